"""An average of the weights is updated outside `no_grad`. It keeps no tensor, only graph nodes."""

import toy
from toy import DEVICE, EPOCHS, FIXED


class Average:
    def __init__(self, model):
        self.shadow = {name: weight.detach().clone() for name, weight in model.named_parameters()}

    def update(self, model):
        for name, weight in model.named_parameters():
            weight = weight.detach() if FIXED else weight
            self.shadow[name] = 0.99 * self.shadow[name] + 0.01 * weight  # change


def main():
    model, optimizer = toy.network()
    batches, average = toy.loader(steps=40, rows=2), Average(model)
    for _ in range(EPOCHS):
        for (x,) in batches:
            toy.learn(optimizer, model(x.to(DEVICE)))
            average.update(model)


main()
