//! Calls and markers.

use super::{code, flag, flags, from_optional, from_owner, to_optional, to_owner};
use crate::{
    Address, Args, Call, Marker, MarkerType, State, Value,
    file::{
        column::{Column, Cursor, unzigzag, zigzag},
        shared::{SharedReader, SharedWriter},
        table::{Row, TableReader, TableWriter},
    },
};

const STATES: [State; 4] = [State::Complete, State::Unfinished, State::EntryOnly, State::EndOnly];
const MARKER_TYPES: [MarkerType; 3] =
    [MarkerType::Mark, MarkerType::ThreadRange, MarkerType::ProcessRange];

/// The most arguments that a call may have.
pub const MAX_ARGS: usize = 255;

#[inline(always)]
pub fn write_call(table: &mut TableWriter<2, 1, 6>, shared: &mut SharedWriter, call: &Call) {
    let Call { owner, tid, start_ns, end_ns, state, correlation, parent, result, stack, .. } =
        *call;
    let (stack, result) = (stack.map(u64::from), result.map(i64::cast_unsigned));
    table.push(Row {
        lane: [from_owner(owner), tid.into()],
        shape: [shared.functions.place(&call.function).into()],
        flags: flags([code(&STATES, state)]),
        values: [Some(start_ns), end_ns, Some(correlation), result, parent, stack],
    });
    table.extra.0.push(call.args.len().min(MAX_ARGS) as u8);
    for arg in call.args.iter().take(MAX_ARGS) {
        write_arg(&mut table.extra, shared, arg);
    }
}

#[inline(always)]
pub fn read_call(table: &mut TableReader<2, 1, 6>, shared: &SharedReader) -> Option<Call> {
    let Row { lane: [owner, tid], shape: [function], flags, values } = table.row()?;
    let [start_ns, end_ns, correlation, result, parent, stack] = values;
    let mut args = Args::new();
    for _ in 0..table.extra.byte()? {
        args.push(read_arg(&mut table.extra, shared)?);
    }
    Some(Call {
        owner: to_owner(owner),
        tid: tid as u32,
        function: shared.functions.get(function)?,
        start_ns: start_ns?,
        end_ns,
        state: flag(&STATES, flags, 0)?,
        correlation: correlation?,
        parent,
        result: result.map(u64::cast_signed),
        args,
        stack: stack.map(|stack| stack as u32),
    })
}

#[inline(always)]
fn write_arg(column: &mut Column, shared: &mut SharedWriter, arg: &Value) {
    match arg {
        Value::Unknown => column.0.push(0),
        Value::Unsigned(value) => {
            column.0.push(1);
            column.number(*value);
        }
        Value::Signed(value) => {
            column.0.push(2);
            column.number(zigzag(*value));
        }
        Value::Address(address) => {
            column.0.push(3);
            column.word(address.0);
        }
        Value::Dim3(sizes) => {
            column.0.push(4);
            sizes.iter().for_each(|&size| column.number(size.into()));
        }
        Value::Text(text) => {
            column.0.push(5);
            column.number(shared.string(text).into());
        }
    }
}

#[inline(always)]
fn read_arg(column: &mut Cursor, shared: &SharedReader) -> Option<Value> {
    Some(match column.byte()? {
        0 => Value::Unknown,
        1 => Value::Unsigned(column.number()?),
        2 => Value::Signed(unzigzag(column.number()?)),
        3 => Value::Address(Address(column.word()?)),
        4 => Value::Dim3([column.number()?, column.number()?, column.number()?].map(|n| n as u32)),
        5 => Value::Text(shared.string(column.number()?)?),
        _ => column.blob().map(|_| Value::Unknown)?,
    })
}

pub fn write_marker(table: &mut TableWriter<2, 1, 3>, shared: &mut SharedWriter, marker: &Marker) {
    let Marker { owner, tid, marker, marker_type, ref text, start_ns, end_ns, state } = *marker;
    table.push(Row {
        lane: [from_owner(owner), tid.into()],
        shape: [from_optional(text.as_ref().map(|text| shared.string(text)))],
        flags: flags([code(&STATES, state), code(&MARKER_TYPES, marker_type)]),
        values: [start_ns, end_ns, Some(marker)],
    });
}

pub fn read_marker(table: &mut TableReader<2, 1, 3>, shared: &SharedReader) -> Option<Marker> {
    let Row { lane: [owner, tid], shape: [text], flags, values } = table.row()?;
    let [start_ns, end_ns, marker] = values;
    Some(Marker {
        owner: to_owner(owner),
        tid: tid as u32,
        marker: marker?,
        marker_type: flag(&MARKER_TYPES, flags, 1)?,
        text: to_optional(text).and_then(|place| shared.string(place.into())),
        start_ns,
        end_ns,
        state: flag(&STATES, flags, 0)?,
    })
}
