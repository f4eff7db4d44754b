"""Training with no plan and no program, as a reference."""


def eager_training(model, batches, rate):
    """Plain SGD. Gives the losses and the last weights."""
    losses = []
    for batch in batches:
        model.zero_grad()
        loss = model(*batch)
        loss.backward()
        losses.append(float(loss))
        for parameter in model.parameters():
            if parameter.grad is not None:
                parameter.data = parameter.numpy() - rate * parameter.grad.numpy()
    return losses, model.state_dict()
