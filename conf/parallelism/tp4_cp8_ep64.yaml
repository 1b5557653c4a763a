# As tp4_ep64, with each row shared by eight context-parallel ranks.
defaults:
  - tp4_ep64
  - _self_

cp: 8
