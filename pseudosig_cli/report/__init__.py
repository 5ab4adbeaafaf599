"""One self-contained HTML page about a run or an ablation. It needs no network and no scripts."""
