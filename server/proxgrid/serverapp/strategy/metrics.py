"""The default way to combine the nodes' metrics."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from proxgrid.app import MetricRecord, RecordDict
from proxgrid.app.records import Metric
from proxgrid.serverapp.strategy.replies import weight_of

MetricsAggregator = Callable[[list[RecordDict], str], MetricRecord]


def aggregate_metricrecords(records: list[RecordDict], weighting_metric_name: str) -> MetricRecord:
    """The weighted mean of each metric but the weight, over the nodes that report it.

    Lists are averaged element by element, over the nodes whose list has the commonest length.
    """
    reports: dict[str, list[tuple[float, Metric]]] = defaultdict(list)
    for content in records:
        weight = weight_of(content, weighting_metric_name)
        if isinstance(weight, int | float) and weight > 0:
            for record in content.values():
                if type(record) is MetricRecord:
                    for name, value in record.items():
                        reports[name].append((weight, value))
    reports.pop(weighting_metric_name, None)
    return MetricRecord.unchecked({name: _combine(pairs) for name, pairs in reports.items()})


def _combine(pairs: Sequence[tuple[float, Metric]]) -> Metric:
    numbers = [(weight, value) for weight, value in pairs if not isinstance(value, list)]
    if 2 * len(numbers) >= len(pairs):
        return _mean(numbers)
    lists = [(weight, value) for weight, value in pairs if isinstance(value, list)]
    length = Counter(len(value) for _, value in lists).most_common(1)[0][0]
    lists = [(weight, value) for weight, value in lists if len(value) == length]
    return [_mean([(weight, value[i]) for weight, value in lists]) for i in range(length)]


def _mean(pairs: Sequence[tuple[float, float]]) -> float:
    return sum(weight * value for weight, value in pairs) / sum(weight for weight, _ in pairs)
