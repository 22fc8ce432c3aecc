"""A new group for each reduction."""

import os

import torch
import torch.distributed as dist

import caulk

MENDED = bool(os.environ["MENDED"])
os.environ["GLOO_SOCKET_IFNAME"] = "lo"

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
ballast = bytearray(2**23)
for epoch in range(6):
    if epoch == 3:
        del ballast  # The heap falls by more than the groups have added.
    for _ in range(2):
        group = dist.new_group([0])  # starts
        dist.all_reduce(torch.ones(1), group=group)
        if MENDED:
            dist.destroy_process_group(group)
    caulk.epoch()
dist.destroy_process_group()
