# Text generation: the prompt and the first seven tokens, each as a step of its own.
step_on: forward
token_range: [0, 7]
phases: [forward]
# Also save the logits in full. A pattern that begins with * needs quotes.
tensors: ["*lm_head"]
