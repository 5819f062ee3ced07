//! The tables of a code object, which give a line or a handler for an offset in its bytecode.

/// `None` for an instruction that the compiler has added.
pub(super) fn line(minor: u8, table: &[u8], first_line: i32, offset: u32) -> Option<u32> {
    let (pairs, offset) = (table.as_chunks::<2>().0, u64::from(offset));
    let (mut end, mut line) = (0, i64::from(first_line));
    match minor {
        // Each pair leads to the start of a line.
        9 => {
            for &[bytes, step] in pairs {
                end += u64::from(bytes);
                if end > offset {
                    break;
                }
                line += i64::from(step as i8);
            }
            line.try_into().ok()
        }
        // Each pair covers some bytes.
        10 => {
            for &[bytes, step] in pairs {
                let step = Some(step as i8).filter(|&step| step != i8::MIN);
                (end, line) = (end + u64::from(bytes), line + i64::from(step.unwrap_or(0)));
                if end > offset {
                    return step.and(line.try_into().ok());
                }
            }
            None
        }
        // Only an entry's first byte has the top bit. It holds the form, and how much is covered.
        _ => {
            for entry in table.chunk_by(|_, next| next & 0x80 == 0) {
                let form = entry[0] >> 3 & 15;
                end += 2 * (u64::from(entry[0] & 7) + 1);
                line += match form {
                    10..=12 => i64::from(form - 10),
                    13 | 14 => signed(&entry[1..])?,
                    _ => 0,
                };
                if end > offset {
                    return line.try_into().ok().filter(|_| form != 15);
                }
            }
            None
        }
    }
}

/// Six bits to a byte, lowest first. The lowest of all is the sign.
fn signed(bytes: &[u8]) -> Option<i64> {
    let last = bytes.iter().take(6).position(|byte| byte & 64 == 0)?;
    let value = bytes[..=last].iter().rfold(0, |high, byte| high << 6 | i64::from(byte & 63));
    Some(if value & 1 == 0 { value >> 1 } else { -(value >> 1) })
}

/// From 3.11: how many values on a frame's stack an exception at `offset` would leave there. They
/// belong to the statements that the instruction is within.
pub(super) fn kept_values(table: &[u8], offset: u32) -> u64 {
    // Six bits to a byte, highest first.
    let mut numbers = table
        .split_inclusive(|byte| byte & 64 == 0)
        .map(|bytes| bytes.iter().take(6).fold(0, |high, byte| high << 6 | u64::from(byte & 63)));
    let mut entries = std::iter::from_fn(|| {
        Some([numbers.next()?, numbers.next()?, numbers.next()?, numbers.next()?])
    });
    let covers =
        |&[start, size, ..]: &[u64; 4]| (start..start + size).contains(&u64::from(offset / 2));
    entries.find(covers).map_or(0, |[.., depth]| depth >> 1)
}
