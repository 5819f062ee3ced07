use std::{collections::BTreeSet, sync::Arc};

use fastrand::Rng;

use super::{column::Column, frame::file_header, *};
use crate::{testing::cases, *};

mod random;

fn write(chunks: &[Vec<Record>]) -> (Vec<u8>, Vec<usize>) {
    let mut file = Vec::new();
    let mut ends = vec![file_header(FORMAT_VERSION).len()];
    let mut writer = Writer::new(&mut file).unwrap();
    let mut encoder = Encoder::default();
    for records in chunks {
        records.iter().for_each(|record| assert!(encoder.push(record).unwrap().is_none()));
        let chunk = encoder.seal().unwrap().unwrap();
        writer.write_chunk(&chunk).unwrap();
        ends.push(ends[ends.len() - 1] + chunk.bytes());
    }
    (file, ends)
}

fn read(file: &[u8]) -> Vec<Record> {
    Reader::new(file).unwrap().map(Result::unwrap).collect()
}

/// The records, and the causes of the losses that the reader added.
fn read_damaged(file: &[u8]) -> (Vec<Record>, Vec<String>) {
    let (mut records, mut causes) = (Vec::new(), Vec::new());
    for record in read(file) {
        match record {
            Record::Loss(loss) if loss.what == Loss::ANY_KIND => causes.push(loss.cause),
            record => records.push(record),
        }
    }
    (records, causes)
}

fn three_chunks() -> Vec<Vec<Record>> {
    let mut rng = Rng::with_seed(1);
    let mut chunks: Vec<_> = (0..3).map(|_| random::records(&mut rng, 12)).collect();
    chunks[2].push(Record::End(End::default()));
    chunks
}

fn file_of_body(body: &[u8]) -> Vec<u8> {
    let mut writer = Writer::new(Vec::new()).unwrap();
    writer.write_chunk(&Chunk::compress(body).unwrap()).unwrap();
    writer.finish().unwrap()
}

fn body_of(records: Vec<Record>) -> Vec<u8> {
    zstd::decode_all(&write(&[records]).0[16 + 32..]).unwrap()
}

#[test]
fn property_every_kind_comes_back_unchanged() {
    for seed in cases(200) {
        let rng = &mut Rng::with_seed(seed);
        let chunks: Vec<_> = (0..rng.usize(1..4)).map(|_| random::records(rng, 100)).collect();
        assert_eq!(read(&write(&chunks).0), chunks.concat(), "seed {seed}");
    }
}

#[test]
fn a_cut_at_any_offset_keeps_the_whole_chunks_before_it() {
    let chunks = three_chunks();
    let (file, ends) = write(&chunks);
    for cut in 0..file.len() {
        match ends[1..].iter().filter(|&&end| end <= cut).count() {
            0 if cut == 0 => assert!(matches!(Reader::new(&file[..0]), Err(Error::Empty))),
            0 => assert!(matches!(Reader::new(&file[..cut]), Err(Error::NothingReadable)), "{cut}"),
            whole => assert_eq!(read(&file[..cut]), chunks[..whole].concat(), "{cut}"),
        }
    }
}

#[test]
fn a_flipped_or_dropped_byte_costs_only_its_chunk() {
    let chunks = three_chunks();
    let (file, ends) = write(&chunks);
    for at in 0..file.len() {
        let mut intact = chunks.clone();
        if let Some(hit) = ends.iter().rposition(|&end| end <= at) {
            intact.remove(hit);
        }
        let mut damaged = file.clone();
        damaged[at] ^= 1 << (at % 8);
        let (records, causes) = read_damaged(&damaged);
        assert_eq!((records, causes.len()), (intact.concat(), 1), "flip at {at}");
        damaged.remove(at);
        assert_eq!(read_damaged(&damaged).0, intact.concat(), "drop at {at}");
    }
}

#[test]
fn a_missing_chunk_is_a_loss() {
    let chunks = three_chunks();
    let (mut file, ends) = write(&chunks);
    file.drain(ends[1]..ends[2]);
    let (records, causes) = read_damaged(&file);
    assert_eq!(records, [&chunks[0][..], &chunks[2]].concat());
    assert_eq!(causes, ["the file is damaged: 1 of its chunks are missing"]);
}

#[test]
fn other_files_and_newer_versions_are_refused() {
    assert!(matches!(Reader::new(&b"{\"traceEvents\": []}"[..]), Err(Error::NotATrace)));
    assert!(matches!(Reader::new(std::io::repeat(0)), Err(Error::NotATrace)));
    assert!(matches!(Reader::new(&file_header(2)[..]), Err(Error::NewerVersion(2))));
}

#[test]
fn a_chunk_that_inflates_past_its_stated_size_is_damage() {
    let mut file = file_of_body(&vec![0; 1 << 20]);
    file[36..40].copy_from_slice(&100u32.to_le_bytes());
    let sum = crc32fast::hash(&file[16..44]);
    file[44..48].copy_from_slice(&sum.to_le_bytes());
    assert!(matches!(Reader::new(&file[..]), Err(Error::NothingReadable)));
}

#[test]
fn property_a_malformed_body_with_a_good_checksum_never_panics() {
    let mut outcomes = BTreeSet::new();
    for seed in cases(500) {
        let rng = &mut Rng::with_seed(seed);
        let mut body = body_of(random::records(rng, 40));
        for _ in 0..rng.usize(1..6) {
            let at = rng.usize(..body.len());
            body[at] = rng.u8(..);
        }
        let count = Reader::new(&file_of_body(&body)[..]).map(Iterator::count).ok();
        assert!(count.is_none_or(|count| count <= body.len()), "seed {seed}");
        outcomes.insert(count.is_some());
    }
    assert!(outcomes.contains(&true), "no case reached the rows");
}

#[test]
fn unknown_kinds_columns_and_fields_are_skipped() {
    let mut json = Column::default();
    json.blob(br#"{"kind":"weather","rain":true}"#);
    json.blob(br#"{"kind":"clock","time_ns":7,"time":"noon","zone":"UTC"}"#);
    let mut body = Column::default();
    json.drain_into(&mut body, 0, 1);
    Column(vec![0, 99, 0]).drain_into(&mut body, 0, 0);
    Column(vec![1, 2, 3]).drain_into(&mut body, 99, 0);
    Column(vec![1, 2, 3]).drain_into(&mut body, 2, 200);
    let clock = Record::Clock(Clock { time_ns: 7, time: "noon".into() });
    assert_eq!(read(&file_of_body(&body.0)), [clock]);
}

#[test]
fn each_operation_comes_once_and_the_unfinished_come_last() {
    let call = |correlation, state| Record::Call(Call { correlation, state, ..Call::default() });
    let begun = |correlation| Record::Begun(call(correlation, State::Unfinished).into());
    let end = Record::End(End::default());
    let chunks = [
        vec![begun(1), begun(2), begun(3)],
        vec![call(3, State::Unfinished), call(1, State::Complete), end.clone()],
    ];
    let expected =
        [call(1, State::Complete), call(2, State::Unfinished), call(3, State::Unfinished), end];
    assert_eq!(read(&write(&chunks).0), expected);
}

#[test]
fn large_records_seal_chunks_and_the_reader_holds_only_so_many() {
    let mut writer = Writer::new(Vec::new()).unwrap();
    for marker in 0..60 {
        let text = Some(Arc::new(marker.to_string() + &"x".repeat(1 << 20)));
        let marker = Record::Marker(Marker { marker, text, ..Marker::default() });
        writer.write(&Record::Begun(marker.into())).unwrap();
    }
    let (records, causes) = read_damaged(&writer.finish().unwrap());
    assert_eq!(records.len(), 48);
    assert_eq!(causes, ["too many operations were unfinished at once"]);
}

#[test]
fn a_record_past_the_limit_becomes_a_loss() {
    let process = Process { command: vec!["x".repeat(5 << 20)], ..Process::default() };
    let records = read(&write(&[vec![Record::Process(process.into())]]).0);
    assert!(matches!(&records[..], [Record::Loss(loss)] if loss.what == "process"));
}
