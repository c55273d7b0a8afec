"""Run a Ray data set through an engine on each GPU. It needs `pip install -e '.[ray]'`."""

import sys

import ray

import stepgraph.ray
from stepgraph import SamplingParams

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
ray.init()  # on this machine, unless RAY_ADDRESS names a cluster
gpus = int(ray.cluster_resources().get("GPU", 0))
countries = ["France", "Peru", "Japan", "Kenya"]
rows = ray.data.from_items([{"prompt": f"The capital of {name} is"} for name in countries])
params = SamplingParams(temperature=0, max_tokens=8)
results = stepgraph.ray.generate(rows, model, params, engines=gpus or 1, batch_size=2)
for row in results.iter_rows():
    print(row["prompt"] + row["generated_text"])
