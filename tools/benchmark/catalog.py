"""Every workload by name, in the order of the report."""

from benchmark.downloaded import DOWNLOADED
from benchmark.workloads import WORKLOADS

CATALOG = DOWNLOADED | WORKLOADS
GROUPS = {
    group: [name for name, workload in CATALOG.items() if workload.group == group]
    for group in ("pretrained", "inference", "training")
}
