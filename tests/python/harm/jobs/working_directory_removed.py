"""A sweep starts in a trial's folder, removes it and trains on. The folder does not come back."""

# harm: alone any_torch
import os
import shutil

home, trial = os.getcwd(), os.path.abspath("trial")
os.mkdir(trial)
os.chdir(trial)

import torch  # noqa: E402

model = torch.nn.Linear(8, 8)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
loader = torch.utils.data.DataLoader(torch.ones(8, 8), 2)


def train():
    for _ in range(3):
        for batch in loader:
            model(batch).sum().backward()
            optimizer.step()


train()
os.chdir(home)
shutil.rmtree(trial)
train()
os.mkdir(trial)
