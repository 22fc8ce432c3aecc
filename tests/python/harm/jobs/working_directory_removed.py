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


def train(batches):
    for batch in batches:
        model(batch).sum().backward()
        optimizer.step()


train(loader)  # No record has been written yet.
os.chdir(home)
shutil.rmtree(trial)
for _ in range(3):
    train(loader)
os.mkdir(trial)
