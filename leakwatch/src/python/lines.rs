//! CPython's three line-table formats. Any bytes decode to something, without a panic.

/// The instructions from the previous run's end up to `end` are on `line`.
#[derive(Debug, PartialEq, Eq)]
pub struct LineRun {
    pub end: u32,
    pub line: Option<u32>,
}

#[derive(Default)]
struct Runs(Vec<LineRun>);

impl Runs {
    fn push(&mut self, instructions: u32, line: Option<i64>) {
        let end = self
            .0
            .last()
            .map_or(0, |run| run.end)
            .saturating_add(instructions);
        let line = line.and_then(|line| line.try_into().ok());
        match self.0.last_mut() {
            Some(last) if last.line == line => last.end = end,
            _ => self.0.push(LineRun { end, line }),
        }
    }
}

pub fn decode(minor: u32, table: &[u8], first_line: u32) -> Vec<LineRun> {
    let mut runs = Runs::default();
    match minor {
        ..=9 => decode_starts(table, first_line.into(), &mut runs),
        10 => decode_ranges(table, first_line.into(), &mut runs),
        _ => decode_locations(table, first_line.into(), &mut runs),
    }
    runs.0
}

/// Pairs of bytes of code and a line step that applies after them.
fn decode_starts(table: &[u8], mut line: i64, runs: &mut Runs) {
    // A long step is split at 255, which is half an instruction.
    let mut bytes = 0;
    for &[length, step] in table.as_chunks().0 {
        bytes += u32::from(length);
        runs.push(bytes / 2, Some(line));
        bytes %= 2;
        line += i64::from(step as i8);
    }
    runs.push(u32::MAX, Some(line));
}

/// Pairs of bytes of code and a line step that applies to them.
fn decode_ranges(table: &[u8], mut line: i64, runs: &mut Runs) {
    for &[length, step] in table.as_chunks().0 {
        let step = Some(step as i8).filter(|step| *step != i8::MIN);
        line += i64::from(step.unwrap_or(0));
        runs.push(u32::from(length) / 2, step.map(|_| line));
    }
}

/// Entries that begin with a byte `1ffffnnn`: a form, and one less than the number of instructions.
fn decode_locations(table: &[u8], mut line: i64, runs: &mut Runs) {
    for entry in table.chunk_by(|_, next| next & 0x80 == 0) {
        let form = entry[0] >> 3 & 0xf;
        line += match form {
            10..=12 => i64::from(form - 10),
            13 | 14 => signed_varint(&entry[1..]),
            _ => 0,
        };
        runs.push(u32::from(entry[0] & 7) + 1, (form != 15).then_some(line));
    }
}

/// Six bits to a byte, lowest first; bit 6 says that more follow, and the value's bit 0 is its sign.
fn signed_varint(bytes: &[u8]) -> i64 {
    let length = bytes
        .iter()
        .position(|byte| byte & 0x40 == 0)
        .map_or(bytes.len(), |last| last + 1);
    let value = bytes[..length.min(6)]
        .iter()
        .rev()
        .fold(0, |value, byte| value << 6 | i64::from(byte & 0x3f));
    if value & 1 == 0 {
        value >> 1
    } else {
        -(value >> 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn runs(minor: u32, table: &[u8]) -> Vec<(u32, Option<u32>)> {
        decode(minor, table, 10)
            .into_iter()
            .map(|run| (run.end, run.line))
            .collect()
    }

    #[test]
    fn decodes_long_and_backward_steps_in_each_format() {
        assert_eq!(
            runs(9, &[0, 1, 255, 0, 45, 0xfe]),
            [(0, Some(10)), (150, Some(11)), (u32::MAX, Some(9))]
        );
        assert_eq!(
            runs(10, &[4, 1, 2, 0x80, 6, 0xff]),
            [(2, Some(11)), (3, None), (6, Some(10))]
        );
        let table = [
            0x80 | 11 << 3 | 1,
            4,
            8,
            0x80 | 15 << 3,
            0x80 | 13 << 3,
            0x48,
            0x03,
            0x80 | 14 << 3,
            5,
            0,
            1,
            1,
        ];
        assert_eq!(
            runs(12, &table),
            [(2, Some(11)), (3, None), (4, Some(111)), (5, Some(109))]
        );
    }
}
