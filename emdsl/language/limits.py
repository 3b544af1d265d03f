"""What a model may not exceed, so that no text can make the compiler hang. docs/language.md lists the same."""

MAX_CHARACTERS = 100_000
MAX_DEPTH = 60  # of blocks and expressions, before and after each `let` is written out
MAX_NODES = 20_000  # in one expression, with each `let` written out
MAX_MODEL_NODES = 100_000  # in all expressions together
MAX_LABELS = 100_000  # in all the dimensions that the text sizes
MAX_AXES = 12
MAX_EXPONENT = 1000
MAX_NUMBER_LENGTH = 100
MAX_LAG = 1000
