"""One hook, made by a helper, appends to a list that the caller knows by another name."""

import toy
from toy import DEVICE, EPOCHS, FIXED


def record(layer):
    store = []
    layer.register_forward_hook(lambda module, inputs, output: store.append(output.detach()))  # change
    return store


def main():
    model, optimizer = toy.network()
    batches, activations = toy.loader(), record(model[2])
    for _ in range(EPOCHS):
        for (x,) in batches:
            toy.learn(optimizer, model(x.to(DEVICE)))  # allocates
        print(activations[-1].std().item())
        if FIXED:
            activations.clear()


main()
