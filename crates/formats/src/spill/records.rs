//! Sorting records. Kernels and functions stay in memory, once each, and the rest is packed.

use std::{io, sync::Arc};

use hsatrace_trace::{
    Address, Args, Barrier, BoundBy, Call, Direction, Dispatch, Domain, Function, Kernel, Marker,
    MarkerType, Memory, MemoryCopy, MemoryOp, Owner, Packet, QueueSample, Record, Source, Space,
    State, Timing, Value,
};
use rustc_hash::FxHashMap;

use super::{Key, Pack, Sorted, Sorter, pack_fields, pack_variants};

const MEMORY_BYTES: usize = 16 << 20;

pack_variants!(BoundBy, Direction, Domain, MarkerType, MemoryOp, Source, Space, State, Timing);
pack_fields!(Owner: pid process);
pack_fields!(Packet: owner tid gpu_id queue index stream correlation source recovered submit_ns
    start_ns end_ns timing bound_by);
pack_fields!(Barrier: packet waits_on);
pack_fields!(QueueSample: owner queue start_ns end_ns samples index pending);
pack_fields!(MemoryCopy: owner tid correlation stream bytes direction src_gpu_id dst_gpu_id
    submit_ns start_ns end_ns timing);
pack_fields!(Memory: owner tid correlation domain time_ns op space address bytes gpu_id);
pack_fields!(Marker: owner tid marker marker_type text start_ns end_ns state);
pack_fields!(Dispatch: packet grid workgroup lds_bytes scratch_bytes);

impl Pack for Address {
    #[inline(always)]
    fn pack(&self, out: &mut Vec<u8>) {
        self.0.pack(out);
    }
    #[inline(always)]
    fn unpack(bytes: &mut &[u8]) -> Option<Self> {
        u64::unpack(bytes).map(Self)
    }
}

fn tagged(out: &mut Vec<u8>, tag: u8, value: &impl Pack) {
    out.push(tag);
    value.pack(out);
}

impl Pack for Value {
    #[inline(always)]
    fn pack(&self, out: &mut Vec<u8>) {
        match self {
            Self::Unsigned(value) => tagged(out, b'u', value),
            Self::Signed(value) => tagged(out, b's', value),
            Self::Address(value) => tagged(out, b'a', value),
            Self::Dim3(value) => tagged(out, b'd', value),
            Self::Text(value) => tagged(out, b't', value),
            _ => out.push(b'?'),
        }
    }
    #[inline(always)]
    fn unpack(bytes: &mut &[u8]) -> Option<Self> {
        match bytes.split_off_first()? {
            b'u' => Pack::unpack(bytes).map(Self::Unsigned),
            b's' => Pack::unpack(bytes).map(Self::Signed),
            b'a' => Pack::unpack(bytes).map(Self::Address),
            b'd' => Pack::unpack(bytes).map(Self::Dim3),
            b't' => Pack::unpack(bytes).map(Self::Text),
            _ => Some(Self::Unknown),
        }
    }
}

// Not by `pack_fields`, since a default call allocates a function.
fn pack_call(call: &Call, out: &mut Vec<u8>) {
    call.owner.pack(out);
    call.tid.pack(out);
    call.start_ns.pack(out);
    call.end_ns.pack(out);
    call.state.pack(out);
    call.correlation.pack(out);
    call.parent.pack(out);
    call.result.pack(out);
    call.stack.pack(out);
    call.args.len().pack(out);
    call.args.iter().for_each(|value| value.pack(out));
}

#[inline(always)]
fn unpack_call(function: Arc<Function>, bytes: &mut &[u8]) -> Option<Call> {
    let mut call = Call {
        function,
        owner: Pack::unpack(bytes)?,
        tid: Pack::unpack(bytes)?,
        start_ns: Pack::unpack(bytes)?,
        end_ns: Pack::unpack(bytes)?,
        state: Pack::unpack(bytes)?,
        correlation: Pack::unpack(bytes)?,
        parent: Pack::unpack(bytes)?,
        result: Pack::unpack(bytes)?,
        stack: Pack::unpack(bytes)?,
        args: Args::default(),
    };
    for _ in 0..usize::unpack(bytes)? {
        call.args.push(Value::unpack(bytes)?);
    }
    Some(call)
}

/// What the packed records refer to by number.
#[derive(Default)]
struct Shared {
    kernels: Vec<Arc<Kernel>>,
    kernel_numbers: FxHashMap<(Owner, u32), usize>,
    functions: Vec<Arc<Function>>,
    function_numbers: FxHashMap<String, usize>,
}

/// The place of `value` in `list`. `last` is where the last value of the same name was put.
fn place<T: PartialEq>(list: &mut Vec<Arc<T>>, last: &mut usize, value: &Arc<T>) -> usize {
    if !list.get(*last).is_some_and(|known| Arc::ptr_eq(known, value) || known == value) {
        *last = list.len();
        list.push(value.clone());
    }
    *last
}

impl Shared {
    fn function_number(&mut self, function: &Arc<Function>) -> usize {
        let last = match self.function_numbers.get_mut(&function.name) {
            Some(last) => last,
            None => self.function_numbers.entry(function.name.clone()).or_default(),
        };
        place(&mut self.functions, last, function)
    }

    fn kernel_number(&mut self, kernel: &Arc<Kernel>) -> usize {
        let last = self.kernel_numbers.entry((kernel.owner, kernel.kernel_id)).or_default();
        place(&mut self.kernels, last, kernel)
    }

    fn pack(&mut self, record: &Record, out: &mut Vec<u8>) {
        match record {
            Record::Call(call) => {
                tagged(out, b'c', &self.function_number(&call.function));
                pack_call(call, out);
            }
            Record::Dispatch(dispatch) => {
                tagged(out, b'd', &dispatch.kernel.as_ref().map(|k| self.kernel_number(k)));
                dispatch.pack(out);
            }
            Record::Barrier(barrier) => tagged(out, b'b', barrier),
            Record::QueueSample(sample) => tagged(out, b'q', sample),
            Record::Copy(copy) => tagged(out, b'y', copy),
            Record::Memory(memory) => tagged(out, b'm', memory),
            Record::Marker(marker) => tagged(out, b'r', marker),
            rare => tagged(out, b'j', &serde_json::to_string(rare).unwrap_or_default()),
        }
    }

    fn unpack(&self, bytes: &mut &[u8]) -> Option<Record> {
        match bytes.split_off_first()? {
            b'c' => {
                let function = self.functions.get(usize::unpack(bytes)?)?;
                unpack_call(function.clone(), bytes).map(Record::Call)
            }
            b'd' => {
                let number: Option<usize> = Pack::unpack(bytes)?;
                let kernel = number.and_then(|number| self.kernels.get(number).cloned());
                Some(Record::Dispatch(Dispatch { kernel, ..Pack::unpack(bytes)? }))
            }
            b'b' => Pack::unpack(bytes).map(Record::Barrier),
            b'q' => Pack::unpack(bytes).map(Record::QueueSample),
            b'y' => Pack::unpack(bytes).map(Record::Copy),
            b'm' => Pack::unpack(bytes).map(Record::Memory),
            b'r' => Pack::unpack(bytes).map(Record::Marker),
            _ => serde_json::from_str(&String::unpack(bytes)?).ok(),
        }
    }
}

pub(crate) struct RecordSorter {
    sorter: Sorter,
    shared: Shared,
}

impl Default for RecordSorter {
    fn default() -> Self {
        Self { sorter: Sorter::new(MEMORY_BYTES), shared: Shared::default() }
    }
}

impl RecordSorter {
    pub fn push(&mut self, key: Key, record: &Record) -> io::Result<()> {
        self.sorter.push(key, |out| self.shared.pack(record, out))
    }

    pub fn finish(self) -> io::Result<SortedRecords> {
        Ok(SortedRecords { sorted: self.sorter.finish()?, shared: self.shared })
    }
}

pub(crate) struct SortedRecords {
    sorted: Sorted,
    shared: Shared,
}

impl SortedRecords {
    pub fn peek(&self) -> Option<Key> {
        self.sorted.peek()
    }

    #[inline(always)]
    pub fn next(&mut self) -> io::Result<Option<(Key, Record)>> {
        self.sorted.next_with(|bytes| self.shared.unpack(bytes))
    }
}
