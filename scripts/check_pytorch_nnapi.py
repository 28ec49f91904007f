"""Runs MobileNetV2 through PyTorch's own NNAPI backend, and compares it with PyTorch.

It needs only PyTorch, a running service, and the folder of `nndriver.nnapi_path()` on
LD_LIBRARY_PATH. The weights are random. It prints one line for each form, and fails on a mismatch.
"""

import copy
import sys
import warnings

import torch
from torch import nn
from torch.ao import quantization
from torch.backends._nnapi.prepare import convert_model_to_nnapi

# Of each stage: the expansion, the channels, the number of blocks, and the first one's stride.
STAGES = (
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
)
# A quantized model may also be twice as far off as PyTorch's nearest other engine is.
FLOAT_ERROR, QUANTIZED_STEPS = 1e-4, 3


def convolution(inputs, outputs, size=1, stride=1, groups=1, is_linear=False):
    """With its batch normalization folded in, as it is after training."""
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups)
    nn.init.kaiming_normal_(layer.weight, nonlinearity="linear" if is_linear else "relu")
    return layer if is_linear else nn.Sequential(layer, nn.ReLU6())


class Block(nn.Module):
    def __init__(self, inputs, outputs, expansion, stride):
        super().__init__()
        wide = inputs * expansion
        self.layers = nn.Sequential(
            *([convolution(inputs, wide)] if expansion > 1 else []),
            convolution(wide, wide, 3, stride, groups=wide),
            convolution(wide, outputs, is_linear=True),
        )
        is_residual = stride == 1 and inputs == outputs
        self.sum = torch.ao.nn.quantized.FloatFunctional() if is_residual else None

    def forward(self, x):
        return self.sum.add(x, self.layers(x)) if self.sum else self.layers(x)


def mobilenet_v2():
    layers, width = [convolution(3, 32, 3, 2)], 32
    for expansion, channels, count, stride in STAGES:
        for number in range(count):
            layers.append(Block(width, channels, expansion, 1 if number else stride))
            width = channels
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(1280, 1000)
    return nn.Sequential(*layers, convolution(width, 1280), *head).eval()


def quantized(model, images):
    """Gives the layer that quantizes an image, and the model."""
    torch.backends.quantized.engine = "qnnpack"
    # The NNAPI backend has no quantized ReLU6, so it becomes a fused ReLU, as is usual.
    for pair in [*model.modules()]:
        if isinstance(pair, nn.Sequential) and isinstance(pair[1], nn.ReLU6):
            pair[1] = nn.ReLU().eval()
            quantization.fuse_modules(pair, ["0", "1"], inplace=True)
    whole = nn.Sequential(quantization.QuantStub(), model).eval()
    whole.qconfig = quantization.get_default_qconfig("qnnpack")
    observed = quantization.prepare(whole)
    observed(images)
    return quantization.convert(observed)


def both_outputs(model, images):
    """PyTorch's and NNAPI's. One compilation runs all the images."""
    rows = [each.contiguous(memory_format=torch.channels_last) for each in images.split(1)]
    rows[0].nnapi_nhwc = True
    through_nnapi = convert_model_to_nnapi(torch.jit.trace(model, rows[0]), rows[0])
    return [torch.cat([run(row) for row in rows]) for run in (model, through_nnapi)]


def other_engines_outputs(model, images):
    for engine in {*torch.backends.quantized.supported_engines} - {"qnnpack", "none"}:
        torch.backends.quantized.engine = engine
        yield copy.deepcopy(model)(images).int_repr().int()  # A copy packs its weights anew.


@torch.no_grad()
def main():
    warnings.simplefilter("ignore")  # PyTorch has deprecated TorchScript and quantized tensors.
    torch.manual_seed(0)
    model = mobilenet_v2()
    images = nn.functional.interpolate(torch.randn(4, 3, 7, 7), 224, mode="bilinear")

    wanted, found = both_outputs(model, images)
    error, spread = ((x - wanted).norm() / wanted.norm() for x in (found, wanted.roll(1, 0)))
    print(f"float32: relative L2 error {error:.1e} (another image's logits: {spread:.1e})")

    quantize, model = quantized(model, images)
    images = quantize(images)
    wanted, found = (each.int_repr().int() for each in both_outputs(model, images))
    gap = min(((x - wanted).abs().max() for x in other_engines_outputs(model, images)), default=0)
    steps, spread = ((x - wanted).abs() for x in (found, wanted.roll(1, 0)))
    print(
        f"uint8: at most {steps.max()} steps apart, {steps.float().mean():.2f} on average "
        f"(another image's logits: {spread.max()} and {spread.float().mean():.2f}; "
        f"PyTorch's nearest other engine: at most {gap})"
    )
    sys.exit(not (error <= FLOAT_ERROR and steps.max() <= max(QUANTIZED_STEPS, 2 * gap)))


if __name__ == "__main__":
    main()
