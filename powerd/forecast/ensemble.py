"""One Holt-Winters model for each season that the step allows, and when to refit them."""

from collections.abc import Mapping

from powerd.cluster.columns import Ints
from powerd.forecast.fitting import FIRST_ALPHA, Fit, History
from powerd.forecast.smoother import DAY, HOUR, WEEK, Season, Smoother

_FIRST_FIT = 32
_PLAIN_WINDOW = 2016


def _seasons(step: float) -> list[Season]:
    """The day comes twice: in fine slots for scheduled jobs, and in hours for people's habits."""
    seasons = (
        Season.of("hourly", HOUR, step, most_slots=60, cycles=168),
        Season.of("daily", DAY, step, most_slots=288, cycles=14),
        Season.of("daily", DAY, step, most_slots=24, cycles=14),
        Season.of("weekly", WEEK, step, most_slots=168, cycles=4),
    )
    return [season for season in dict.fromkeys(seasons) if season.slots > 1]


class Ensemble:
    def __init__(self, step: float, horizons: Ints) -> None:
        self.plain = Smoother(Season("none", step, 1, _PLAIN_WINDOW), step, horizons, FIRST_ALPHA)
        self.seasonal = [Smoother(season, step, horizons) for season in _seasons(step)]
        self.members = [self.plain, *self.seasonal]
        self._due = [_FIRST_FIT, *(2 * member.season.slots for member in self.seasonal)]

    def due(self) -> dict[int, History]:
        """The members that want a fit, by number. A season's first is due once the history holds two."""
        return {n: member.history() for n, member in enumerate(self.members) if member.closed >= self._due[n]}

    def gains_season(self, fits: Mapping[int, Fit]) -> bool:
        return not all(self.members[number].fitted for number in fits)

    def adopt(self, fits: Mapping[int, Fit]) -> None:
        for number, fit in fits.items():
            member = self.members[number]
            member.adopt(fit)
            self._due[number] = fit.closed + min(fit.closed, member.season.window // 2)
