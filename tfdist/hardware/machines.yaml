# The machines that `tfdist.plan` knows by name. docs/planning.md says how to add your own.
# Each figure is for one device, as a backend lists them, and is the peak that its source gives.
#   tflops_*: dense matrix products. A missing half precision runs at the speed of float32.
#   link_gb_per_s: to the other devices, one way.
#   compute_capability, multiprocessors: what XLA needs to compile for a GPU that is not there.
devices:
  CPU:
    kind: CPU
    memory: {value: 30 GB, source: "Kaggle's notebook documentation, as summarised at https://portal.yandex.com.tr/yaozet/programming/kaggle-notebooks-overview-id2-nJKdkCoP"}
    tflops_float32: {value: 0.14, source: "Assumed: four virtual CPUs are 2 cores, at 2.2 GHz and 32 operations a cycle"}
    memory_gb_per_s: {value: 20, source: "Assumed: about one channel of DDR4"}
  T4:
    kind: GPU
    memory: {value: 16 GB, source: &t4 "https://sysrqmts.com/en/gpus/nvidia/tesla/t4"}
    tflops_float32: {value: 8.141, source: *t4}
    tflops_float16: {value: 65.13, source: *t4}
    memory_gb_per_s: {value: 320, source: *t4}
    link_gb_per_s: {value: 15.7, source: &pcie "PCIe 3.0 x16: https://hpc-notes.pages.dev/reference/pcie"}
    watts: {value: 70, source: *t4}
    compute_capability: {value: 7.5, source: &chips "https://sysrqmts.com/gpus/compare/nvidia-a100-sxm4-40-gb-vs-nvidia-tesla-t4"}
    multiprocessors: {value: 40, source: *chips}
  P100:
    kind: GPU
    memory: {value: 16 GiB, source: &p100 "https://tech4gamers.com/nvidia-tesla-p100-will-be-available-in-two-variants-of-16gb-12gb-hbm2/"}
    tflops_float32: {value: 9.3, source: *p100}
    tflops_float16: {value: 18.7, source: *p100}
    memory_gb_per_s: {value: 732, source: &dell "Dell EMC Ready Solutions for AI, page 17: http://www.manualshelf.com/manual/dell/high-performance-computing-solution-resources/reference-guide-english/page-17.html"}
    link_gb_per_s: {value: 15.7, source: *pcie}
    watts: {value: 250, source: *p100}
    compute_capability: {value: 6.0, source: &cuda "NVIDIA's list: https://developer.nvidia.com/cuda-gpus"}
    multiprocessors: {value: 56, source: "3,584 cores, at 64 each: https://hmc-tech.com/gpu/nvidia-t4-vs-nvidia-tesla-p100-sxm"}
  V100:
    kind: GPU
    memory: {value: 16 GiB, source: &v100 "https://www.techrival.com/nvidia-volta-tesla-v100-cards-detailed-150w-single-slot-300w-dual-slot-gv100-powered-pcie-accelerators/"}
    tflops_float32: {value: 15, source: *v100}
    tflops_float16: {value: 125, source: "https://developer.nvidia.com/programming-tensor-cores-cuda-9-0"}
    memory_gb_per_s: {value: 900, source: *dell}
    link_gb_per_s: {value: 150, source: *dell}
    watts: {value: 300, source: *dell}
    compute_capability: {value: 7.0, source: *cuda}
    multiprocessors: {value: 80, source: "https://sysrqmts.com/es/gpus/compare/nvidia-tesla-t4-vs-nvidia-tesla-v100-sxm3-32-gb"}
  A100:
    kind: GPU
    memory: {value: 40 GiB, source: &a100 "https://glennklockwood.com/garden/processors/A100"}
    tflops_float32: &tf32 {value: 156, source: "TF32, which both backends use by default: https://glennklockwood.com/garden/processors/A100"}
    tflops_float16: &a100_half {value: 312, source: *a100}
    tflops_bfloat16: *a100_half
    memory_gb_per_s: {value: 1555, source: *a100}
    link_gb_per_s: &nvlink3 {value: 300, source: *a100}
    watts: &a100_watts {value: 400, source: *a100}
    compute_capability: &ampere {value: 8.0, source: *chips}
    multiprocessors: &a100_units {value: 108, source: *chips}
  A100-80GB:
    kind: GPU
    memory: {value: 80 GiB, source: *a100}
    tflops_float32: *tf32
    tflops_float16: *a100_half
    tflops_bfloat16: *a100_half
    memory_gb_per_s: {value: 2039, source: "https://www.thundercompute.com/blog/nvidia-a100-specs-full-guide"}
    link_gb_per_s: *nvlink3
    watts: *a100_watts
    compute_capability: *ampere
    multiprocessors: *a100_units
  TPU-v3:
    kind: TPU
    memory: {value: 16 GiB, source: &v3 "Half of a chip's, which has two cores: https://cloud.google.com/tpu/docs/v3"}
    # By default a TPU multiplies float32 matrices in bfloat16.
    tflops_float32: &v3_flops {value: 61.5, source: *v3}
    tflops_bfloat16: *v3_flops
    memory_gb_per_s: {value: 450, source: *v3}
    link_gb_per_s: {value: 166, source: "A pod's all-reduce bandwidth, 340 TB/s, over its 2048 cores: https://cloud.google.com/tpu/docs/v3"}
    watts: {value: 131, source: *v3}
  TPU-v5e:
    kind: TPU
    memory: {value: 16 GiB, source: &v5e "https://docs.cloud.google.com/tpu/docs/v5e"}
    tflops_float32: &v5e_flops {value: 197, source: *v5e}
    tflops_bfloat16: *v5e_flops
    memory_gb_per_s: {value: 819, source: *v5e}
    link_gb_per_s: {value: 200, source: *v5e}

machines:
  kaggle-cpu: 1xCPU
  kaggle-t4x2: 2xT4
  kaggle-p100: 1xP100
  kaggle-tpu-v3-8: 8xTPU-v3
  kaggle-tpu-v5e-8: 8xTPU-v5e
  4xV100: 4xV100
  8xA100-80GB: 8xA100-80GB
