"""`all_reduce` in `torch.distributed`. The runner starts one process per rank."""

import torch
import torch.distributed as dist

from benchmarks.measure import Laps, Result, Settings, main
from benchmarks.torch_model import process_group
from benchmarks.workloads import fingerprint, payload, size_label


def run(settings: Settings) -> Result:
    result = Result()
    with process_group(settings) as device:
        for size, count in settings.sizes:
            mine = torch.from_numpy(payload(size) + settings.rank).to(device)
            dist.all_reduce(mine)
            result.answer += fingerprint(mine.cpu().numpy())
            # In place, its fastest way; on zeros, because repeated sums of others overflow.
            mine.zero_()
            for _ in (laps := Laps(count, warmup=2)):
                dist.all_reduce(mine)
                if device.type == "cuda":
                    torch.cuda.synchronize()
            result.metrics[size_label(size)] = laps.median_ms
    return result


if __name__ == "__main__":
    main(run)
