//! Calls and markers.

use std::sync::Arc;

use super::{code, flag, flags, from_optional, from_owner, to_optional, to_owner};
use crate::{
    Address, Call, Marker, MarkerType, State, Value,
    file::{
        column::{Column, Cursor, unzigzag, zigzag},
        shared::{SharedReader, SharedWriter},
        table::{Row, TableReader, TableWriter},
    },
};

const STATES: [State; 4] = [State::Complete, State::Unfinished, State::EntryOnly, State::EndOnly];
const MARKER_TYPES: [MarkerType; 3] =
    [MarkerType::Mark, MarkerType::ThreadRange, MarkerType::ProcessRange];

const UNKNOWN: u8 = 0;
const UNSIGNED: u8 = 1;
const SIGNED: u8 = 2;
const ADDRESS: u8 = 3;
const DIM3: u8 = 4;
const TEXT: u8 = 5;

/// The most arguments that a call may have.
const MAX_ARGS: usize = 255;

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
pub fn read_call(
    table: &mut TableReader<2, 1, 6>,
    shared: &SharedReader,
    call: &mut Call,
) -> Option<()> {
    let Row { lane: [owner, tid], shape: [function], flags, values } = table.row()?;
    let [start_ns, end_ns, correlation, result, parent, stack] = values;
    let count = table.extra.byte()?.into();
    call.args.resize(count);
    for arg in call.args.iter_mut() {
        read_arg(&mut table.extra, shared, arg)?;
    }
    let function = shared.functions.get(function)?;
    if !Arc::ptr_eq(function, &call.function) {
        call.function = function.clone();
    }
    (call.owner, call.tid, call.state) = (to_owner(owner), tid as u32, flag(&STATES, flags, 0)?);
    (call.start_ns, call.end_ns) = (start_ns?, end_ns);
    (call.correlation, call.parent) = (correlation?, parent);
    (call.result, call.stack) = (result.map(u64::cast_signed), stack.map(|stack| stack as u32));
    Some(())
}

/// The three commonest kinds stand apart from the rest, here and in `read_arg`, so that they
/// are told by comparisons: a jump table is slow where indirect branches are not predicted.
#[inline(always)]
fn write_arg(column: &mut Column, shared: &mut SharedWriter, arg: &Value) {
    match arg {
        Value::Unsigned(value) => {
            column.0.push(UNSIGNED);
            column.number(*value);
        }
        Value::Address(address) => {
            column.0.push(ADDRESS);
            column.word(address.0);
        }
        Value::Dim3(sizes) => {
            column.0.push(DIM3);
            sizes.iter().for_each(|&size| column.number(size.into()));
        }
        _ => write_rarer_arg(column, shared, arg),
    }
}

#[inline(never)]
fn write_rarer_arg(column: &mut Column, shared: &mut SharedWriter, arg: &Value) {
    let (tag, number) = match arg {
        Value::Signed(value) => (SIGNED, zigzag(*value)),
        Value::Text(text) => (TEXT, shared.string(text).into()),
        Value::Unknown => return column.0.push(UNKNOWN),
        Value::Unsigned(_) | Value::Address(_) | Value::Dim3(_) => unreachable!("see write_arg"),
    };
    column.0.push(tag);
    column.number(number);
}

#[inline(always)]
fn read_arg(column: &mut Cursor, shared: &SharedReader, arg: &mut Value) -> Option<()> {
    match column.byte()? {
        UNSIGNED => *arg = Value::Unsigned(column.number()?),
        ADDRESS => *arg = Value::Address(Address(column.word()?)),
        DIM3 => {
            *arg = Value::Dim3([
                column.number()? as u32,
                column.number()? as u32,
                column.number()? as u32,
            ])
        }
        tag => *arg = read_rarer_arg(column, shared, tag)?,
    }
    Some(())
}

#[inline(never)]
fn read_rarer_arg(column: &mut Cursor, shared: &SharedReader, tag: u8) -> Option<Value> {
    match tag {
        UNKNOWN => Some(Value::Unknown),
        SIGNED => column.number().map(unzigzag).map(Value::Signed),
        TEXT => shared.string(column.number()?).map(Value::Text),
        _ => column.blob().map(|_| Value::Unknown),
    }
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
