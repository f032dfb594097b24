"""Times ONNX Runtime on the CPU as `yolotrain bench --only cpu` times ours: an image on each core. Prints images a second.

usage: onnx_speed.py MODEL.onnx
"""

import argparse
import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime

SECONDS = 3


def images_per_second(model: str) -> float:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    (source,) = session.get_inputs()
    feed = {source.name: np.random.default_rng(0).random(source.shape, dtype=np.float32)}

    def rate(_: int) -> float:
        # The first runs allocate.
        for _ in range(2):
            session.run(None, feed)
        start, runs = time.perf_counter(), 0
        while time.perf_counter() - start < SECONDS:
            session.run(None, feed)
            runs += 1
        return runs / (time.perf_counter() - start)

    threads = os.cpu_count() or 1
    with ThreadPoolExecutor(threads) as pool:
        return sum(pool.map(rate, range(threads)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    print(f"{images_per_second(parser.parse_args().model):.1f}")
