"""Read what W&B logged offline."""

import struct

BLOCK, HEADER = 32768, 7


def offline_records(path):
    """W&B's offline file is a header, and then records cut to fit blocks, as in LevelDB's log."""
    from wandb.proto.wandb_internal_pb2 import Record

    raw, at, pieces = path.read_bytes(), HEADER, b""
    while at + HEADER <= len(raw):
        _, length, kind = struct.unpack_from("<IHB", raw, at)
        pieces += raw[at + HEADER : at + HEADER + length]
        at += HEADER + length
        if kind in (1, 4):
            yield Record.FromString(pieces)
            pieces = b""
        if -at % BLOCK < HEADER:
            at += -at % BLOCK
