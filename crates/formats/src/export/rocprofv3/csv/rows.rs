//! The rows of rocprofv3's `_trace.csv` files.

use hsatrace_trace::Record;

use crate::{
    export::{
        line::Line,
        rocprofv3::{
            ALLOCATION, COPY, DISPATCH, MARKER, Numbers, call_kind, copy_nodes, memory_node,
            memory_operation,
        },
        slice::Slice,
        subjects::{Subject, Trace},
    },
    rocprofv3::is_formula,
};

pub(super) const KERNEL_COLUMNS: &str = "Kind Agent_Id Queue_Id Stream_Id Thread_Id Dispatch_Id Kernel_Id \
    Kernel_Name Correlation_Id Start_Timestamp End_Timestamp LDS_Block_Size Scratch_Size VGPR_Count \
    Accum_VGPR_Count SGPR_Count Workgroup_Size_X Workgroup_Size_Y Workgroup_Size_Z Grid_Size_X \
    Grid_Size_Y Grid_Size_Z";
pub(super) const API_COLUMNS: &str =
    "Domain Function Process_Id Thread_Id Correlation_Id Start_Timestamp End_Timestamp";
pub(super) const COPY_COLUMNS: &str = "Kind Direction Stream_Id Source_Agent_Id Destination_Agent_Id \
    Correlation_Id Start_Timestamp End_Timestamp";
pub(super) const ALLOCATION_COLUMNS: &str =
    "Kind Operation Agent_Id Allocation_Size Address Correlation_Id Start_Timestamp End_Timestamp";

pub(super) trait Cells {
    /// `before`, and then text as a cell that no spreadsheet runs.
    fn quoted(&mut self, before: &str, text: &str) -> &mut Self;
    fn agent(&mut self, node: Option<u32>) -> &mut Self;
}

impl Cells for Line {
    fn quoted(&mut self, before: &str, text: &str) -> &mut Self {
        self.raw(before).raw(if is_formula(text) { "\"'" } else { "\"" });
        if text.contains('"') { self.raw(&text.replace('"', "\"\"")) } else { self.raw(text) }
            .raw("\"")
    }

    fn agent(&mut self, node: Option<u32>) -> &mut Self {
        match node {
            Some(node) => self.number(",\"Agent ", node).raw("\""),
            None => self.raw(",\"\""),
        }
    }
}

/// Appends the row of a slice.
pub(super) fn row(
    line: &mut Line,
    slice: &Slice,
    numbers: &mut Numbers,
    subject: &Subject,
    trace: &Trace,
) {
    let pid = subject.process.owner.pid;
    let stream = |stream| subject.stream_id(stream).unwrap_or(0);
    let correlation = match &slice.record {
        Record::Dispatch(dispatch) => {
            let packet = &dispatch.packet;
            line.quoted("", DISPATCH.1).agent(trace.node(packet.gpu_id)).number(",", packet.queue);
            line.number(",", stream(packet.stream)).number(",", packet.tid.unwrap_or(0));
            line.number(",", numbers.dispatch());
            line.number(",", numbers.kernel(dispatch.kernel.as_ref())).quoted(",", &slice.name());
            packet.correlation
        }
        Record::Call(call) => {
            line.quoted("", call_kind(call).1).quoted(",", &call.function.name);
            line.number(",", pid).number(",", call.tid);
            Some(call.correlation)
        }
        Record::Marker(marker) => {
            line.quoted("", MARKER.1).quoted(",", &slice.name());
            line.number(",", pid).number(",", marker.tid);
            Some(numbers.marker())
        }
        Record::Copy(copy) => {
            let [from, to] = copy_nodes(copy, trace);
            line.quoted("", COPY.1).quoted(",", &slice.name()).number(",", stream(copy.stream));
            line.agent(from).agent(to);
            copy.correlation
        }
        Record::Memory(memory) => {
            line.quoted("", ALLOCATION.1).quoted(",", memory_operation(memory));
            line.agent(memory_node(memory, trace)).number(",", memory.bytes.unwrap_or(0));
            line.raw(&format!(",\"{:#018x}\"", memory.address.unwrap_or_default().0));
            memory.correlation
        }
        _ => None,
    };
    line.number(",", correlation.unwrap_or(0));
    line.number(",", slice.span.start_ns).number(",", slice.span.closed_end_ns());
    if let Record::Dispatch(dispatch) = &slice.record {
        let kernel = dispatch.kernel.as_deref();
        let static_lds = kernel.and_then(|kernel| kernel.lds_bytes).or(dispatch.lds_bytes);
        line.number(",", u64::from(static_lds.unwrap_or(0)).next_multiple_of(512));
        line.number(",", dispatch.scratch_bytes.unwrap_or(0));
        let registers = kernel.map_or([None; 3], |k| [k.vgprs, k.accum_vgprs, k.sgprs]);
        let sizes = [dispatch.workgroup, dispatch.grid].map(Option::unwrap_or_default);
        for number in registers.map(|count| count.unwrap_or(0)).iter().chain(sizes.as_flattened()) {
            line.number(",", *number);
        }
    }
}
