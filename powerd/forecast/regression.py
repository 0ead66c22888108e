"""Many small linear models that learn side by side, a block of samples at a time."""

import numpy as np

from powerd.cluster.columns import Floats

_CAUTION = 30
"""How many samples the first weights, all zero, are worth."""
_HALF_LIFE = 1500
_OUTLIER = 2.0
_KEPT_AT_A_CHANGE = 0.05


class OnlineRegression:
    """Recursive least squares with a fading memory, in which an outlier counts for less (Huber's weights)."""

    def __init__(self, models: int, signals: int) -> None:
        self.weights: Floats = np.zeros((models, signals))
        self._information: Floats = np.zeros((models, signals, signals))
        self._caution = _CAUTION * np.eye(signals)
        self._samples = 0.0

    def learn(self, signals: Floats, errors: Floats) -> None:
        """Signals are [model, sample, signal] and errors [model, sample], in units of the sample's usual error."""
        fading = 0.5 ** (errors.shape[1] / _HALF_LIFE)
        weighted = signals.swapaxes(1, 2) / np.maximum(1, np.abs(errors) / _OUTLIER)[:, None]
        self._information = fading * self._information + weighted @ signals
        self._samples = fading * self._samples + errors.shape[1]
        step = np.linalg.solve(self._information + self._caution, weighted @ errors[..., None])
        self.weights = self.weights + step[..., 0]

    def loosen(self) -> None:
        """For when a signal first appears: the weights were learnt without it."""
        self._information *= _KEPT_AT_A_CHANGE
        self._samples *= _KEPT_AT_A_CHANGE

    def influence(self) -> Floats:
        """How far each signal has typically moved the result, in usual errors, in the model where it counts most."""
        sizes = np.sqrt(np.diagonal(self._information, axis1=1, axis2=2) / max(1.0, self._samples))
        influence: Floats = (sizes * self.weights).max(axis=0)
        return influence
