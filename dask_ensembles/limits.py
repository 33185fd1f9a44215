"""The documented limits on training data. Each is enforced as soon as the data is seen to exceed it."""

MAX_FEATURES = 100_000
MAX_CLASSES = 2_000
MAX_BINS = 65_535
MAX_CATEGORIES = 16_383  # per column; the most frequent are kept, and the others are treated as missing
MAX_MAGNITUDE = 1e18  # of a target or a sample weight: their product must fit in a float32 gradient
MAX_GROUP_ROWS = 10_000
