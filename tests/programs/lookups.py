"""Calls lookuplib's functions, each given as NAME:SIZE,SIZE, and prints the config that each call had."""

import json
import sys

import torch
from lookuplib import ops

w, seen = torch.randn(32, 32), {}
for name, _, sizes in (argument.partition(":") for argument in sys.argv[1:]):
    function, how = getattr(ops, name.partition("/")[0]), name.partition("/")[2]
    if how == "compiled":
        function = torch.compile(lambda x, w, function=function: function(x, w) + 1, backend="eager", fullgraph=True)
    for size in sizes.split(","):
        x = torch.zeros(int(size), 32) if name == "warmed_up_on_zeros" else torch.randn(int(size), 32)
        x, weights = (x.double(), w.double()) if how == "double" else (x.requires_grad_(name == "wrong_backward"), w)
        more = {"given": [{"BLOCK": 16}], "adds_to_its_output": [torch.zeros(int(size), 32)]}.get(name, [])
        function(x, weights, *more)
        seen.setdefault(name, {})[size] = ops.used[-1]
print(json.dumps(seen))
