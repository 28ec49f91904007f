"""The kinds of result, by the names that `--kind` takes."""

from enum import StrEnum


class Kind(StrEnum):
    CLASSES = "classes"
    SSD = "ssd"
    YOLO = "yolo"
    YOLOX = "yolox"
    YOLONAS = "yolonas"
    ANCHORS = "anchors"
    MASK = "mask"
    LANDMARKS = "landmarks"
    IMAGE = "image"
    ANOMALY = "anomaly"
    RAW = "raw"
