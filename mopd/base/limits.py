"""The limits beyond which mopd refuses a file, a template or a request. docs/reliability.md lists them."""

ROW_CHARACTERS = 10**8  # of a data file's line, row or cell, once it is decompressed
IMAGE_BYTES = 2**25  # of an image's file
IMAGE_PIXELS = 2**26
IMAGES = 256  # of one row
IMAGE_SECONDS = 30  # to fetch one
CONFIG_VALUES = 200_000  # keys and values, with every alias written out
CONFIG_CHARACTERS = 2**22  # of those keys and values, and the bytes of their file
TEMPLATE_SECONDS = 2  # of CPU time, for one rendering
MESSAGE_SECONDS = 0.01  # more for each message of a conversation, since some templates compare every pair
TEMPLATE_CHARACTERS = 2**25  # that one rendering writes, and of any value that it makes
TEMPLATE_DIGITS = 4300  # of a number that it computes; Python prints no more
SPARE_BYTES = 2**24  # of disk beside a checkpoint: for the tokenizer, and the logs and summary that explain a failure
STAGING_SHARE = 0.1  # of a machine's memory; a larger checkpoint is written straight from the GPUs

MESSAGE_BYTES = 2**28
PAYLOAD_BYTES = 2**30  # one prompt's samples, put to the buffer
PUTS = 1024  # in one call
SCORES = 256  # samples in one call
INLINE_BYTES = 2**20  # of one prompt's arrays; a replica writes larger ones to the volume
NAME_CHARACTERS = 256
SETTINGS_CHARACTERS = 2**16  # that a trainer passes to the replicas

CALLS_AT_WORK = 512  # in one service; the others wait, unread
CALLS_PER_CONNECTION = 256  # the others wait in the client
CALLS_WAITING = 16_384

CANDIDATES = 4096  # at one position
CANDIDATE_SCORES = 2**25  # of one sample
STOP_TOKENS = 256  # that count as one action
PROMPTS = 1024  # in one call
PROMPT_CHARACTERS = 2**22
RESPONSE_TOKENS = 2**20
TEMPERATURES = (1e-6, 1e6)  # 0 is also allowed. Outside this range, logits overflow or lose their precision.

DOMAINS = 1024
ROWS = 10**8  # of one domain
SLOTS = 2**20  # prompts that are pending at once
WAIT_SECONDS = 60
RECEIVERS = 1024  # of one broadcast
GROUPS = 256  # open broadcast groups; opening another closes the least recently used
METRICS = 256  # that a task reports at once, and that a run follows for one domain
