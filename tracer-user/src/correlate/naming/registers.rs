//! What a kernel's descriptor says it is given (`AMDHSAKernelDescriptor.h`).

use hsatrace_trace::Kernel;

use crate::process::code::Descriptor;

/// Fills in the sizes. Registers are counted as rocprofv3 does, in units that depend on the GPU.
pub fn describe(descriptor: &Descriptor, gfx_version: Option<u64>, kernel: &mut Kernel) {
    (kernel.lds_bytes, kernel.scratch_bytes) = (Some(descriptor[0]), Some(descriptor[1]));
    let (rsrc3, rsrc1, is_wave32) = (descriptor[11], descriptor[12], descriptor[14] & 1 << 10 != 0);
    let (vector_blocks, sgprs) = ((rsrc1 & 63) + 1, ((rsrc1 >> 6 & 15) / 2 + 1) * 16);
    let [vgprs, accum_vgprs, sgprs] = match gfx_version {
        Some(90008) => [vector_blocks * 4, vector_blocks * 4, sgprs],
        Some(90010 | 90400..=90599) => {
            let vgprs = ((rsrc3 & 63) + 1) * 4;
            [vgprs, (vector_blocks * 8).saturating_sub(vgprs), sgprs]
        }
        Some(90000..=90099) => [vector_blocks * 4, 0, sgprs],
        Some(100_000..=120_099) => [vector_blocks * if is_wave32 { 8 } else { 4 }, 0, 128],
        _ => return,
    };
    (kernel.vgprs, kernel.accum_vgprs, kernel.sgprs) =
        (Some(vgprs), Some(accum_vgprs), Some(sgprs));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_family_counts_in_its_own_units() {
        let mut descriptor = [0; 16];
        (descriptor[11], descriptor[12], descriptor[14]) = (2, 5 | 3 << 6, 1 << 10);
        let counts = |gfx| {
            let mut kernel = Kernel::default();
            describe(&descriptor, gfx, &mut kernel);
            [kernel.vgprs, kernel.accum_vgprs, kernel.sgprs]
        };
        assert_eq!(counts(Some(90006)), [24, 0, 32].map(Some));
        assert_eq!(counts(Some(90008)), [24, 24, 32].map(Some));
        assert_eq!(counts(Some(90402)), [12, 36, 32].map(Some));
        assert_eq!(counts(Some(110_000)), [48, 0, 128].map(Some));
        assert_eq!(counts(Some(120_500)), [None; 3]);
        assert_eq!(counts(None), [None; 3]);
    }
}
