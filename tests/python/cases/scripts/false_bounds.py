"""Lists that leak, each behind a test that could be taken for a bound."""

import toy
from toy import DEVICE, EPOCHS


def main():
    model, optimizer = toy.network()
    batches, step = toy.loader(), 0
    first_few, later, not_last, until_done, each_epoch, printed, good = [], [], [], [], [], [], []
    by_name = {}
    for epoch in range(EPOCHS):
        kept = 0
        for index, (x,) in enumerate(batches):
            output = model(x.to(DEVICE))
            loss = toy.learn(optimizer, output).item()
            output = output.detach()[:16]
            step += 1
            if step > 10**6:
                return
            until_done.append(output.clone())
            if index < 5:
                first_few.append(output.clone())
            if epoch > 0:
                later.append(output.clone())
            if epoch < EPOCHS - 1:
                not_last.append(output.clone())
            if kept < 6:
                each_epoch.append(output.clone())
                kept += 1
            printed.append(output.clone())
            if len(printed) % 100 == 0:
                print(step)
            name = "step %d" % step  # noqa: UP031
            by_name[name] = output.clone()
            if loss < 100:
                good.append(output.clone())


main()
