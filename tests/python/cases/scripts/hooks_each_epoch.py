"""A hook is registered in every epoch and never removed. Each keeps the last output that it saw."""

import toy
from toy import DEVICE, EPOCHS, FIXED


def watch(layer):
    latest = {}

    def remember(module, inputs, output):
        latest["output"] = output.detach().clone()  # allocates

    return latest, layer.register_forward_hook(remember)  # change


def main():
    model, optimizer = toy.network()
    batches = toy.loader()
    for _ in range(EPOCHS):
        latest, handle = watch(model[2])
        for (x,) in batches:
            toy.learn(optimizer, model(x.to(DEVICE)))
        print(latest["output"].shape)
        if FIXED:
            handle.remove()


main()
