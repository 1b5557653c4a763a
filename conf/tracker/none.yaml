# metrics.jsonl is written all the same.
kind: none
