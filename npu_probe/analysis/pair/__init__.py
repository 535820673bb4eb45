"""The second stage: which call and value of the reference stands for each of the target."""
