"""The command line, which at its end prints how many values it read from safetensors files."""

import dataclasses
import sys

from t5x_metrics import cli
from t5x_metrics._src.models import checkpoints, tensor_files

sizes = []


def counted(tensor):
    def read(box):
        values = tensor.read(box)
        sizes.append(values.size)
        return values

    return dataclasses.replace(tensor, read=read)


def open_tensors(path):
    return {name: counted(tensor) for name, tensor in tensor_files.open_tensors(path).items()}


if __name__ == "__main__":
    checkpoints.open_tensors = open_tensors
    status = cli.main(sys.argv[1:])
    print(f"values read: {sum(sizes)}")
    sys.exit(status)
