"""Work is put off in closures, which are run but never dropped."""

import toy
from toy import DEVICE, EPOCHS, FIXED


class Deferred:
    def __init__(self):
        self.jobs = []
        self.done = 0

    def later(self, job):
        self.jobs.append(job)  # change

    def run(self):
        results = [job() for job in self.jobs[self.done :]]
        if FIXED:
            del self.jobs[:]
        self.done = len(self.jobs)
        return results


def step(model, optimizer, x, deferred):
    output = model(x.to(DEVICE))  # allocates
    toy.learn(optimizer, output)
    scores = output.detach()
    deferred.later(lambda: scores.max().item())


def main():
    model, optimizer = toy.network()
    batches, deferred = toy.loader(), Deferred()
    for _ in range(EPOCHS):
        for (x,) in batches:
            step(model, optimizer, x, deferred)
        print(max(deferred.run()))


main()
