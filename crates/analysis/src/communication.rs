//! Which kernels move data between GPUs, by their names.

/// A kernel is communication if its name has one of these.
const LIBRARIES: &[&str] = &["nccl", "rccl", "msccl", "rocshmem"];
/// Or, in lower case and without `_`, one of these.
const COLLECTIVES: &[&str] = &[
    "allreduce",
    "allgather",
    "reducescatter",
    "alltoall",
    "all2all",
    "crossdevicereduce",
    "quickreduce",
];

/// DeepEP's namespaces, which its ports keep.
const EXPERT_NAMESPACES: &[&str] =
    &["deep_ep", "hybrid_ep", "internode", "internode_ll", "intranode"];
/// Its kernels that move tokens between ranks, or wait for other ranks, have one of these.
const EXPERT_EXCHANGES: &[&str] = &["dispatch", "combine", "notify", "barrier", "cleanlowlatency"];
/// Those that only prepare or finish an exchange have one of these too.
const EXPERT_LOCAL: &[&str] = &["layout", "prologue", "epilogue"];
/// MoRI's kernels start with one of these. Those that it compiles at run time have no namespace.
const MORI: &[&str] = &["epdispatch", "epcombine", "moriepdispatch", "moriepcombine"];

/// Whether a demangled name is that of a collective, or of other traffic between GPUs.
/// Parameters and template arguments are left out: a compute kernel may mention a collective.
pub fn is_communication(name: &str) -> bool {
    let name = name.replace("(anonymous namespace)", "");
    let name = name.split(['<', '(']).next().unwrap_or_default();
    // In `asyncClear`, a capital starts another word.
    let has_library = |word: &&str| name.contains(word) || name.contains(&word.to_uppercase());
    let joined = name.replace('_', "").to_lowercase();
    let has_collective =
        |word: &&str| joined.contains(word) && !joined.contains(&format!("sm{word}"));
    LIBRARIES.iter().any(has_library)
        || COLLECTIVES.iter().any(has_collective)
        || is_expert_exchange(name)
}

/// Whether a kernel sends tokens to the experts of other ranks, or brings their results back.
fn is_expert_exchange(name: &str) -> bool {
    let mut path = name.trim_end().rsplit([':', ' ']);
    let function = path.next().unwrap_or_default().replace('_', "").to_lowercase();
    let has_any = |words: &[&str]| words.iter().any(|word| function.contains(word));
    let is_deep_ep = path.any(|namespace| EXPERT_NAMESPACES.contains(&namespace));
    let is_mori = MORI.iter().any(|start| function.starts_with(start));
    (is_mori || is_deep_ep && has_any(EXPERT_EXCHANGES)) && !has_any(EXPERT_LOCAL)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn collectives_are_told_from_other_reductions() {
        assert!(is_communication("ncclDevKernel_Generic_1(ncclDevKernelArgsStorage<4096ul>)"));
        assert!(is_communication("void vllm::cross_device_reduce_1stage<half, 8>(int)"));
        assert!(is_communication("void (anonymous namespace)::two_shot_all_reduce_kernel()"));
        assert!(!is_communication("void at::native::reduce_kernel<512, 1>(AllReduceOp)"));
        for compute in ["small_reduce_kernel", "async_clear", "asyncClear", "src_clone"] {
            assert!(!is_communication(compute), "{compute}");
        }
    }

    #[test]
    fn exchanges_with_experts_are_told_from_the_work_around_them() {
        for exchange in [
            "void deep_ep::intranode::dispatch<8, 768, 8192>(int4*)",
            "void deep_ep::internode_ll::combine<false, 7168>(void*)",
            "void deep_ep::intranode::barrier<8>(int**, int)",
            "void deep_ep::elastic::hybrid_dispatch_impl<true>(void*)",
            "void dpsk::ep::internode::cached_notify<false>(int)",
            "void primus_turbo::deep_ep::intranode::cached_notify_combine<8>(void**, int*)",
            "void mori::moe::EpDispatchIntraNodeKernel<hip_bfloat16>(EpDispatchCombineArgs<float>)",
            "EpCombineLowLatencyAsyncRecvTransfer_bf16",
            "mori_ep_dispatch_tdm_fp4x2",
        ] {
            assert!(is_communication(exchange), "{exchange}");
        }
        for compute in [
            "void deep_ep::layout::get_dispatch_layout<256, 4, 8>(long const*)",
            "void deep_ep::internode::get_dispatch_layout<256, 32, 8>(long const*)",
            "void cdpsk::ep::CUB_200500::DeviceScanKernel<DispatchScan>(int*)",
            "void dpsk::gemm::fp8_gemm_kernel<7168>(void*)",
            "void flash::flash_fwd_splitkv_combine_kernel<128>(Params)",
            "void moe_sum(mori::moe::EpDispatchCombineArgs<float>)",
            "prep_dispatch_kernel",
            "dispatch",
        ] {
            assert!(!is_communication(compute), "{compute}");
        }
    }
}
