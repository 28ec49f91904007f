"""PyTorch at its best: channels last, cuDNN's quickest algorithms, replayed as a CUDA graph.

Without CUDA it runs eagerly on the CPU, which serves only to try the benchmark.
"""

import copy

import torch

torch.backends.cudnn.benchmark = True
torch.backends.cudnn.allow_tf32 = False
torch.backends.cuda.matmul.allow_tf32 = False
torch.set_grad_enabled(False)

_WARM_UP_RUNS = 3


def _as_nchw(images):
    """A view of an NHWC array, which is torch's channels-last layout."""
    return torch.from_numpy(images).permute(0, 3, 1, 2)


def on_cpu(module, inputs):
    return [module(_as_nchw(inputs[0])).numpy()]


class TorchPeer:
    def __init__(self, module, inputs, half):
        self._has_cuda = cuda = torch.cuda.is_available()
        self._device, dtype = "cuda" if cuda else "cpu", torch.float16 if half else torch.float32
        self.description = f"{torch.__version__} on {self._device}"
        self._module = copy.deepcopy(module).to(self._device, dtype)
        self._module.to(memory_format=torch.channels_last)
        staged = torch.empty(inputs[0].shape, dtype=dtype, pin_memory=cuda)
        self._pinned_input = staged.permute(0, 3, 1, 2).copy_(_as_nchw(inputs[0]))
        self._input = self._pinned_input.to(self._device, copy=True)
        self._forward()
        self._replay = self._captured() if cuda else self._forward
        self._pinned_output = torch.empty(self._output.shape, dtype=dtype, pin_memory=cuda)

    def from_pinned(self, _):
        """The input already lies in pinned memory, in the model's own type."""
        self._input.copy_(self._pinned_input, non_blocking=True)
        self._replay()
        self._pinned_output.copy_(self._output, non_blocking=True)
        if self._has_cuda:
            torch.cuda.current_stream().synchronize()
        return [self._pinned_output.numpy()]

    def from_array(self, inputs):
        """From and to ordinary float32 arrays, as nndriver is called."""
        self._input.copy_(_as_nchw(inputs[0]).to(self._device))
        self._replay()
        return [self._output.float().cpu().numpy()]

    def _forward(self):
        self._output = self._module(self._input)

    def _captured(self):
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(_WARM_UP_RUNS):
                self._forward()
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            self._forward()
        return graph.replay
