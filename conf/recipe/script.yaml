# @package _global_
# Any program that torchrun could start. Give script.path or script.module, and its arguments after `--`.
task: script
script:
  args: []
