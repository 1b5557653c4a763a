# The same kinds as pp2_cp2_ep2, for 256 devices.
defaults:
  - pp2_cp2_ep2
  - _self_

pp: 8
cp: 8
ep: 32
