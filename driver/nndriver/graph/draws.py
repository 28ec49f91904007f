"""What backends must agree on in RANDOM_MULTINOMIAL: its generator, which is SplitMix64.

Draw n, from 1, starts as the two seeds side by side plus n times STEP. Each round then replaces x
with (x ^ x >> shift) * factor. The result is a fraction of 2^64, which picks from the running sums
of its row's probabilities.
"""

STEP = 0x9E3779B97F4A7C15
ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))
NO_CLASS = "a row has no finite logit"
