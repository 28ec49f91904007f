import numpy as np

from tests.hal import cases
from tests.support.models import Builder

X = np.float32([1, -2, 3, -4])


def negation(dimensions=(4,), *kind):
    b = Builder()
    return cases.finished(b, (b.op("NEG", b.input(dimensions, *kind)), dimensions))


def counting():
    return cases.counting(lambda document: document)


def room(count=4):
    return np.zeros(count, np.float32)
