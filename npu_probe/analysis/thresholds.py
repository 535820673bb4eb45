"""Every threshold of `compare`, with the measurement or the arithmetic behind it.

A *unit* is one rounding of a run's dtype. A value's *typical error* is that of its inputs plus one unit. "Healthy"
figures are the largest seen on tests/cases/zoo.py in float16, bfloat16 and autocast against float32.
"""

# How many times the typical error a value may hold.
FORWARD_MARGIN = 5.0  # healthy: 2.2, and 3.9 for RoPE with rounded frequencies
BACKWARD_MARGIN = 6.0  # healthy: 2.5
OPERATOR_MARGIN = 5.0  # over what the operator's own rule expects; that of a module with a single operator
WEIGHT_MARGIN = 2.0  # weights and data were rounded once, which is 0.4 units as a rule and 1 at most
REPLICA_MARGIN = 2.0  # units between ranks that compute the same; healthy on CPUs: 0
SLICE_MARGIN = 1.3  # over what a whole may hold, for one rank's slice of it, which is a smaller sample
NOISE_MARGIN = 4.0  # over a second healthy run, which is a single sample
CERTAIN_MARGIN = 4.0  # over an operator's limit, to be a finding that needs no edge to confirm it

# How many units a module's own code may add in a followed run, where its inputs have no error to amplify.
FOLLOWED_FORWARD = 2.0  # healthy: 0.43 for one rounding
FOLLOWED_BACKWARD = 3.5
FOLLOWED_ATTENTION = 2.5  # times those, for what comes out of attention, whose queries and scores were rounded
OWN_CHOICE = 0.45  # the error of a router that chose otherwise: one token may hold most of a gradient

# No value passes with more error than this, however much the rules would excuse.
LEAST_CEILING = 0.25  # a tensor whose last eighth is zeros is 0.37 off
INHERITED_CEILING = 2.0  # times the typical error, if that is more: a sum of two inputs may have both their errors
HIGHEST_CEILING = 0.9  # half of the right values is 1.0 off, and unrelated ones 1.4

# What rounding never does to more than a few elements.
FEW_ELEMENTS = 16
REVERSED = 0.85  # the distance over the sum of the norms: 1 for the negative, 0.71 for unrelated values
RESIZED = 0.35  # the share by which a norm falls short: 0.5 for half, 0.29 beside an unrelated error of its own size
PEAK_WEIGHT = 0.25  # one element that is off by the largest element's size counts as this much L2 error
LEFTOVERS = 0.7  # a value this far off is unrelated to the other, as in unused slots of a cache

# Errors that do not depend on a value's size.
ZERO_MARGIN = 12.0  # units of its terms that are left of a sum which is zero in theory
UNDERFLOW_SPACINGS = 5.0  # of float16's subnormal numbers, for each element; products of them lose more than one

# Operators that were not compared ("hops") add up like a random walk.
HOPS_PER_UNIT = 32
HOPS_OF_MODULE, HOPS_OF_MATRIX, HOPS_OF_MODEL = 32, 16, 2048  # assumed inside a call that has no records

# Computations that amplify an error.
SCORE_SIZE = 8.0  # attention does so by rms(q) * rms(k) over this; healthy: 138 times, in Pythia's last layer
RECTIFIED_SHARE = 3.0  # an activation function, by rms(input) / rms(result) over this; healthy: 9 times, in Whisper
LOGIT_SIZE = 2.0  # a loss, by the rms of its input over this
UNSEEN_LOSS_GAIN = 4.0  # at least, where the loss is computed outside every recorded call
VECTOR_GAIN = 4.0  # CPU kernels sum a norm's gradient in the tensor's own dtype; healthy: 15 times the typical error
SUMMED_ROWS = 64  # such a sum over more rows is off by the root of as many more; healthy: 46 units for 512 rows
CREST = 4.0  # largest element over rms; an input with outliers beyond this weighs more in a vector's gradient

# Single tokens, where runs were aligned by them.
# The worst token counts as if the whole value were off by its error over this, plus the digits of the tokens' number.
TOKEN_SPREAD = 1.5  # healthy: the worst of 410 tokens has 4.8 times the error of all, in SmolLM2's logits
WRONG_TOKEN = 0.5  # in a value that is blamed: a token is wrong from this share of the allowed error on,
LEAST_OF_WORST = 0.05  # and of the worst token's

# Where in a blamed value its error lies. These only explain: no verdict depends on them.
SLICE_OF_WORST = 0.1  # a slice is wrong as a token is, from this share of the worst on, or beyond CERTAIN_MARGIN
WRONG_ELEMENT = 8.0  # times the allowed error, for one element: 40 standard deviations of a typical error
WRONG_CONTRAST = 3.0  # the wrong slices over the others; with less, the whole dimension is wrong

# Choices: tokens, experts, indices.
FLIPS_PER_ERROR = 4.0  # the share of top-1 choices that may flip, over the scores' relative error
WIDEST_CHOICE = 8  # the j-th of the top k flips j times as often as the first, up to this
MOST_FLIPS = 0.5  # share; wrong choices differ in nearly all places
FLIP_MATTERS = 0.25  # a flip is reported if it moves the model's result by this much

# Updates. Adam moves an element by a whole step however small its gradient, so a flipped sign counts in full.
UPDATE_MARGIN = 4.0  # times the root of the gradient's error; Adam's first step on normal gradients: 1.1
VECTOR_UPDATE = 0.85  # a third of a fused attention bias has no true gradient, which Adam turns into 0.82
HIGHEST_UPDATE = 1.3  # Adam's step on unrelated gradients is 1.4 off
FOLLOWED_UPDATE = 20.0  # units, where both optimizers were given the same gradients, and keep moments of their own
SKETCHED_UPDATE = 1e-6  # of the parameter's norm: what is left of sketches' own rounding when two are subtracted

# Origins and their consequences.
NO_EFFECT = 1e-3  # a difference has had no effect where no more than this share of it is left
CONSEQUENCE_MARGIN = 4.0  # behind a culprit, because large errors do not travel as tamely as rounding does
SWAMPING_ERROR = 0.05  # behind a culprit, an input this far off explains any result

SKETCH_SPREAD = 1.3  # an estimate this close to its limit may belong on the other side
SETTING_MARGIN = 8.0  # a number that differs by this many roundings was not just computed in another way
QUANTISED_SHARE = 0.25  # of the modules with weights; if fewer are quantised, that is a lone downcast
INT8_UNIT = 2.0**-6  # a step of 1/127 of the largest value, which is some 7 times the rms
