"""Immutable state is rebuilt at each step, with one more entry in its tuple."""

from typing import NamedTuple

import toy
from toy import DEVICE, EPOCHS, FIXED


class State(NamedTuple):
    step: int
    hidden_states: tuple


def advance(state, hidden):
    earlier = () if FIXED else state.hidden_states
    return State(state.step + 1, (*earlier, hidden))


def main():
    model, optimizer = toy.network()
    batches, state = toy.loader(), State(0, ())
    for _ in range(EPOCHS):
        for (x,) in batches:
            output = model(x.to(DEVICE))
            toy.learn(optimizer, output)
            hidden = output.detach().relu()  # allocates
            state = advance(state, hidden)  # change


main()
