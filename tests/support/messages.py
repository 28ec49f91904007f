"""Models as a client of the bare stubs sends them."""

from nndriver.transport.uploads import Upload


def encode_model(model):
    return Upload.of(model).message(inline=True)[0]


def decode_model(message):
    return Upload.from_message(message).load()
