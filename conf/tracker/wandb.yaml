# Weights & Biases. An offline run opens no connection; `wandb sync` uploads it later.
kind: wandb
mode: ${oc.env:WANDB_MODE,offline}
entity: ${oc.env:WANDB_ENTITY,null}
project: ${oc.env:WANDB_PROJECT,manyhead}
