"""The wavelet transform of the WD module beside `ptwt`, forward and backward. Nothing else should be running.

    python -m tests.benchmarks.wavelets [--cpu-time]

Both give LL and LH + HL + HH. `ptwt` is timed in whichever memory layout suits it better. It has no `periodization`
mode, so it gets `periodic`, which adds up to two rows and columns.
"""

import argparse
import time
from functools import partial
from typing import get_args

import ptwt
import torch

from hsitool.models.wavelet_pooling import Wavelet, WaveletTransform

# Both of WDCNN's modules on nuclei and on the paper's tiles, and WD-VGG16's fourth.
SHAPES = (32, 64, 27, 27), (32, 128, 14, 14), (4, 64, 256, 256), (4, 128, 128, 128), (8, 512, 32, 32)


def with_ptwt(x, wavelet):
    low, details = ptwt.wavedec2(x, wavelet, mode="periodic", level=1)
    return low, details[0] + details[1] + details[2]


def milliseconds(transform, x, clock):
    """The best of several runs: of the forward alone, and with the backward."""
    times = []
    for _ in range(4):
        start = clock()
        parts = transform(x)
        middle = clock()
        torch.autograd.grad(parts, x, parts)
        times.append((middle - start, clock() - start))
    return 1000 * torch.tensor(times).amin(0)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine, with OMP_NUM_THREADS=1")
    clock = time.process_time if parser.parse_args().cpu_time else time.perf_counter
    print(f"{torch.get_num_threads()} threads. Milliseconds forward / forward and backward, and the gain on ptwt.")
    print(f"{'':27}{'ptwt':>15}{'channels last, as trained':>33}{'channels first':>33}")
    for wavelet in get_args(Wavelet):
        for shape in SHAPES:
            layouts = torch.channels_last, torch.contiguous_format
            inputs = [torch.randn(shape).contiguous(memory_format=layout).requires_grad_() for layout in layouts]
            theirs = torch.minimum(*(milliseconds(partial(with_ptwt, wavelet=wavelet), x, clock) for x in inputs))
            line = f"{wavelet:9}{shape!s:18}{theirs[0]:7.1f} /{theirs[1]:6.1f}"
            for x in inputs:
                ours = milliseconds(WaveletTransform(wavelet), x, clock)
                line += "{:11.1f} /{:6.1f}{:6.1f}× /{:4.1f}×".format(*ours, *(theirs / ours))
            print(line, flush=True)


if __name__ == "__main__":
    main()
