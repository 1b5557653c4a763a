# Weights & Biases. An offline run opens no connection; `wandb sync` uploads it later.
kind: wandb
mode: ${oc.select:env.WANDB_MODE,${oc.env:WANDB_MODE,offline}}
entity: ${oc.select:env.WANDB_ENTITY,${oc.env:WANDB_ENTITY,null}}
project: ${oc.select:env.WANDB_PROJECT,${oc.env:WANDB_PROJECT,manyhead}}
