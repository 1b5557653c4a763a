"""Five published launch lines after shell expansion, with their environments and the files that they read."""

import json
import shlex
from dataclasses import dataclass, field


@dataclass
class LaunchLine:
    text: str
    variables: str = ""
    files: dict = field(default_factory=dict)

    @property
    def words(self):
        return shlex.split(self.text)

    @property
    def environment(self):
        return dict(word.split("=", 1) for word in self.variables.split())

    def write_files(self, folder):
        for name, text in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)


TWO_NODES = "torchrun --nproc_per_node 8 --nnodes 2 --node_rank 0 --master_addr localhost --master_port 23456"

AQUILA = LaunchLine(
    f"""{TWO_NODES} aquila_pretrain.py --not_call_launch --batch_size 6 --epochs 1 --gradient_accumulation_steps 1
    --lr 6.0e-5 --warm_up 0.2 --weight_decay 0.1 --adam_beta1 0.9 --adam_beta2 0.95
    --save_dir checkpoints_out/aquila_experiment/1 --pre_load_dir checkpoints_in --experiment_name aquila_experiment
    --model_name aquila-7b --wandb_dir wandb/aquila_experiment/1 --yaml_config Aquila-pretrain.yaml""",
    """NCCL_SOCKET_IFNAME=eth0 NCCL_IB_DISABLE=0 NCCL_IB_CUDA_SUPPORT=1 NCCL_IB_GID_INDEX=0 NCCL_IB_HCA=mlx5_2,mlx5_5
    NCCL_DEBUG=debug OMP_NUM_THREADS=4 WANDB_MODE=offline""",
    {
        "Aquila-pretrain.yaml": "batch_size: 10\ngradient_accumulation_steps: 1\nlr: 3.0e-4\nwarm_up: 0.01\n"
        "eps: 1.0e-8\nbmt_loss_scale: 131072\nsave_interval: 1000\nlog_interval: 10\nsave_optim: True\nsave_rng: True\n"
    },
)

_RUN = "Skywork-13B-Base-sft-peaklr1e-4-steps1000-gbs32"
ZERO3_OFFLOAD = {
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "steps_per_print": 10,
    "bf16": {"enabled": True},
    "zero_optimization": {
        "stage": 3,
        "offload_optimizer": {"device": "cpu"},
        "offload_param": {"device": "cpu"},
        "contiguous_gradients": True,
        "reduce_bucket_size": 1e7,
        "stage3_prefetch_bucket_size": 1e7,
        "stage3_param_persistence_threshold": 1e5,
        "stage3_max_live_parameters": 1e9,
        "stage3_max_reuse_distance": 1e9,
        "sub_group_size": 1e9,
    },
}
SKYWORK = LaunchLine(
    f"""{TWO_NODES} train/train.py --logging_steps 1 --logging_dir tensorboard/{_RUN} --logging_strategy steps
    --logging_first_step True --report_to wandb --run_name {_RUN} --save_strategy steps --save_total_limit 500
    --save_steps 500 --output_dir run_output/{_RUN} --overwrite_output_dir --task_type sft --do_train
    --max_seq_length 4096 --max_steps 1000 --lr_scheduler_type constant_with_warmup --learning_rate 1e-4
    --weight_decay 0.1 --warmup_steps 20 --adam_beta1 0.9 --adam_beta2 0.95 --gradient_accumulation_steps 2
    --per_device_train_batch_size 1 --do_eval --evaluation_strategy steps --eval_steps 500
    --per_device_eval_batch_size 1 --model_name_or_path models/Skywork-13B-base
    --tokenizer_name_or_path models/Skywork-13B-base --sft_dataset_dir data/sft --data_cache_dir data/cache --seed 1234
    --deepspeed train/ds_config/zero3_offload.json --gradient_checkpointing --ddp_find_unused_parameters False
    --preprocessing_num_workers 12 --ddp_timeout 30000 --torch_dtype bfloat16 --bf16 --load_in_kbits 16""",
    """WANDB_API_KEY=placeholder-secret WANDB_ENTITY=team WANDB_PROJECT=skywork NCCL_IB_HCA=mlx5 NCCL_IB_TC=136
    NCCL_IB_SL=5 NCCL_IB_GID_INDEX=3 NCCL_IB_TIMEOUT=22 NCCL_SOCKET_IFNAME=bond0 NCCL_DEBUG=INFO""",
    {"train/ds_config/zero3_offload.json": json.dumps(ZERO3_OFFLOAD, indent=2)},
)

MOE = LaunchLine(
    """python -m torch.distributed.launch --nproc_per_node 8 --nnodes 1 --node_rank 0 --master_addr localhost
    --master_port 6021 pretrain_gpt.py --use-mcore-models --reuse-fp32-param --tensor-model-parallel-size 1
    --pipeline-model-parallel-size 2 --expert-model-parallel-size 2 --context-parallel-size 2
    --context-parallel-algo megatron_cp_algo --use-cp-send-recv-overlap --overlap-grad-reduce --overlap-param-gather
    --num-layers-per-virtual-pipeline-stage 1 --use-distributed-optimizer --disable-bias-linear --num-layers 4
    --hidden-size 4096 --ffn-hidden-size 4096 --num-attention-heads 32 --group-query-attention --num-query-groups 4
    --tokenizer-type PretrainedFromHF --tokenizer-name-or-path models/llama-2-7b-hf --make-vocab-size-divisible-by 1
    --seq-length 32768 --max-position-embeddings 32768 --micro-batch-size 1 --global-batch-size 16 --lr 1.0e-6
    --min-lr 1.0e-7 --train-iters 15 --lr-decay-style cosine --lr-warmup-fraction 0.01
    --untie-embeddings-and-output-weights --attention-dropout 0.0 --hidden-dropout 0.0 --init-method-std 0.01
    --position-embedding-type rope --normalization RMSNorm --swiglu --use-fused-rotary-pos-emb --use-fused-swiglu
    --use-fused-rmsnorm --use-flash-attn --no-masked-softmax-fusion --attention-softmax-in-fp32
    --no-gradient-accumulation-fusion --use-fused-ring-attention-update --use-fused-moe-token-permute-and-unpermute
    --weight-decay 0.1 --clip-grad 1.0 --adam-beta1 0.9 --adam-beta2 0.95 --adam-eps 1e-5 --initial-loss-scale 4096.0
    --bf16 --num-experts 40 --moe-router-topk 5 --moe-grouped-gemm --moe-token-dispatcher-type alltoall
    --moe-alltoall-overlap-comm --moe-permutation-async-comm --load checkpoints/deepseek-base --finetune
    --no-load-optim --no-load-rng --no-save-optim --no-save-rng --data-path data/alpaca_text_document --split 100,0,0
    --log-interval 1 --save-interval 2000 --eval-interval 1000 --eval-iters 10 --log-throughput --swap-attention
    --recompute-num-layers 4 --recompute-method block --enable-recompute-layers-per-pp-rank
    --distributed-backend nccl""",
    "CUDA_DEVICE_MAX_CONNECTIONS=1 PYTORCH_NPU_ALLOC_CONF=expandable_segments:True",
)

DSV32 = LaunchLine(
    """torchrun --nnodes=2 --node_rank=0 --nproc_per_node=16 --master_addr=localhost --master_port=6300
    --local-ranks-filter 0 --role rank --tee 3 -m torchtitan_npu.entry --job.config_file v32.toml""",
    """HCCL_CONNECT_TIMEOUT=7200 HCCL_EXEC_TIMEOUT=7200 ACL_DEVICE_SYNC_TIMEOUT=7200 CUDA_DEVICE_MAX_CONNECTIONS=1
    PYTORCH_NPU_ALLOC_CONF=expandable_segments:True CPU_AFFINITY_CONF=1 TASK_QUEUE_ENABLE=2 STREAMS_PER_DEVICE=32
    MULTI_STREAM_MEMORY_RESERVE=1 GLOO_SOCKET_IFNAME=enp23s0f3 HCCL_SOCKET_IFNAME=enp23s0f3 HCCL_IF_BASE_PORT=30000
    PYTHONUNBUFFERED=1 TORCHFT_LIGHTHOUSE=http://localhost:29510""",
    {
        "v32.toml": """
job = {dump_folder = "outputs", custom_config_module = "torchtitan_npu.config.custom_config"}
lr_scheduler = {warmup_steps = 200, decay_ratio = 0.8, decay_type = "cosine", min_lr_factor = 1}
optimizer = {name = "AdamW", lr = 7.3e-6, eps = 1e-6, weight_decay = 0.1, beta2 = 0.95, virtual_optimizer = true}
activation_checkpoint = {mode = "full", selective_ac_option = "op"}
checkpoint = {enable = false, interval = 10000, initial_load_path = "weights", initial_load_in_hf = true}
profiling = {enable_profiling = false, profile_ranks = [0]}
compile = {enable = false, components = ["loss"]}
quantize.linear.float8.filter_fqns = ["output", "router.gate"]
debug.moe_force_load_balance = false

[model]
name = "deepseek_v32"
flavor = "671B_debug_128die"
hf_assets_path = "/data/models/DeepSeek-V3.2-bf16"
converters = ["npu_dsa", "npu_rms_norm", "npu_permute", "npu_gmm", "npu_rope"]

[training]
steps = 1000
seq_len = 4096
local_batch_size = 1
global_batch_size = 512
dataset = "enwiki-eod"
dataset_path = "enwiki"

[parallelism]
tensor_parallel_degree = 4
expert_parallel_degree = 64
expert_tensor_parallel_degree = 1
data_parallel_shard_degree = -1
fsdp_reshard_after_forward = "always"
pipeline_parallel_schedule = "Interleaved1F1B"
"""
    },
)

FEATURES = LaunchLine(
    f"{TWO_NODES} offoload_features_hv.py --batch_size 1 --dataloader_num_workers 16 --config_path part0.yaml",
    """OMNISTORE_LOAD_STRICT_MODE=0 TOKENIZERS_PARALLELISM=false TORCH_LOGS=+dynamo,recompiles,graph_breaks
    TORCHDYNAMO_VERBOSE=1 TORCH_NCCL_ENABLE_MONITORING=1 NCCL_IB_GID_INDEX=3 NCCL_IB_HCA=mlx5_0
    NCCL_SOCKET_IFNAME=eth0 NCCL_SOCKET_TIMEOUT=3600000 NCCL_DEBUG=WARN NCCL_P2P_LEVEL=NVL NCCL_NET_GDR_LEVEL=2""",
)
