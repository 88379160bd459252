"""A small ReLU classifier, trained with Adam."""

from itertools import pairwise

import numpy as np

from misclick.stats.logistic import sigmoid
from misclick.utils.arrays import Floats, Mask
from misclick.utils.jit import tiered_compiler

HIDDEN_LAYERS = (256, 128, 64)
_BATCH_SIZE = 512
_MAX_EPOCHS = 200
_LEARNING_RATE = 5e-3
_TARGET_LOSS = 0.02

Layers = list[tuple[Floats, Floats]]


def train_mlp(inputs: Floats, labels: Mask) -> Floats:
    """Return all parameters as one vector. Training stops at `_TARGET_LOSS`, or when the loss stops falling."""
    rng = np.random.default_rng(0)
    inputs = inputs.astype(np.float32, copy=False)
    width = inputs.shape[1]
    size = sum(
        (input_width + 1) * output_width for input_width, output_width in pairwise((width, *HIDDEN_LAYERS, 1))
    )
    parameters, gradient, momentum, second_moment = np.zeros((4, size), np.float32)
    layers, gradients = _view_layers(parameters, width), _view_layers(gradient, width)
    for weights, _ in layers:
        weights[:] = (rng.random(weights.shape, np.float32) - 0.5) * (24 / sum(weights.shape)) ** 0.5
    # With few items, a random first layer would outlast training as noise in the scores.
    layers[0][0][:] *= 0.1

    first_layer_moment = _view_layers(second_moment, width)[0][0]
    steps, losses = 0, []
    for _ in range(_MAX_EPOCHS):
        loss = 0.0
        for batch in np.array_split(rng.permutation(len(inputs)), -(-len(inputs) // _BATCH_SIZE)):
            loss += _compute_gradients(layers, gradients, inputs[batch], labels[batch]) / len(inputs)
            steps += 1
            rate = _LEARNING_RATE * 0.1 / (1 - 0.9**steps) * ((1 - 0.999**steps) / 0.001) ** 0.5
            _apply_adam_step(
                parameters, gradient, momentum, second_moment, first_layer_moment, np.float32(rate)
            )
        losses.append(loss)
        if loss < _TARGET_LOSS or min(losses[:-10], default=np.inf) < min(losses[-10:]) + 1e-3:
            break
    return parameters.copy()


@tiered_compiler.register_kernel(seconds_per_element=1e-5)
def _apply_adam_step(
    parameters: Floats,
    gradient: Floats,
    momentum: Floats,
    second_moment: Floats,
    first_layer_moment: Floats,
    rate: np.float32,
) -> None:
    """Update all but `gradient` in place. `first_layer_moment` is a view of `second_moment`.

    The weights into a unit of the first layer share a second moment: the inputs are principal axes, and with a
    step size each, the noisy ones would learn as fast as any.
    """
    for index in range(len(parameters)):
        momentum[index] = momentum[index] * np.float32(0.9) + gradient[index]
        second_moment[index] = second_moment[index] * np.float32(0.999) + gradient[index] * gradient[index]
    width, unit_count = first_layer_moment.shape
    totals = np.zeros(unit_count, np.float32)
    for row in range(width):
        for unit in range(unit_count):
            totals[unit] += first_layer_moment[row, unit]
    for row in range(width):
        for unit in range(unit_count):
            first_layer_moment[row, unit] = totals[unit] / np.float32(width)
    for index in range(len(parameters)):
        parameters[index] -= momentum[index] / (np.sqrt(second_moment[index]) + np.float32(3e-7)) * rate


def predict_mlp(parameters: Floats, inputs: Floats) -> Floats:
    logits = _compute_activations(
        _view_layers(parameters, inputs.shape[1]), inputs.astype(np.float32, copy=False)
    )[-1]
    return sigmoid(logits[:, 0].astype(np.float64))


def _view_layers(parameters: Floats, width: int) -> Layers:
    """Return each layer's weights and biases, as views of `parameters`."""
    layers, start = [], 0
    for input_width, output_width in pairwise((width, *HIDDEN_LAYERS, 1)):
        block = parameters[start : start + (input_width + 1) * output_width].reshape(
            input_width + 1, output_width
        )
        layers.append((block[:-1], block[-1]))
        start += block.size
    return layers


def _compute_activations(layers: Layers, inputs: Floats) -> list[Floats]:
    activations = [inputs]
    for depth, (weights, biases) in enumerate(layers):
        output = activations[-1] @ weights
        _add_biases(output, biases, np.float32(0 if depth < len(HIDDEN_LAYERS) else -np.inf))
        activations.append(output)
    return activations


@tiered_compiler.register_kernel(seconds_per_element=1e-6)
def _add_biases(outputs: Floats, biases: Floats, minimum: np.float32) -> None:
    for row in range(len(outputs)):
        for unit in range(len(biases)):
            output = outputs[row, unit] + biases[unit]
            outputs[row, unit] = minimum if output < minimum else output


def _compute_gradients(layers: Layers, gradients: Layers, inputs: Floats, labels: Mask) -> float:
    """Fill in the gradients of the mean log loss, and return the summed loss."""
    *activations, logits = _compute_activations(layers, inputs)
    # Clipping keeps denormal numbers, which are very slow, out of the products.
    error = (sigmoid(logits.clip(-20, 20)) - labels[:, None]) / len(inputs)
    for depth in reversed(range(len(layers))):
        np.matmul(activations[depth].T, error, out=gradients[depth][0])
        error.sum(axis=0, out=gradients[depth][1])
        if depth:
            # BLAS is slow at the outer product that the last layer needs.
            weights = layers[depth][0].T
            error = error * weights if len(weights) == 1 else error @ weights
            error *= activations[depth] > 0
    return float(np.logaddexp(0, np.where(labels, -logits[:, 0], logits[:, 0])).sum())
