//! Numbers as people write them in a scenario file: `75`, `"75"`, `"75%"`, `"2s"`.

use common::settings::{Count, Millis};
use serde::{Deserialize, Deserializer};

type Partition = Count<0, { i32::MAX as u64 }>;

pub(super) fn partition<'de, D: Deserializer<'de>>(input: D) -> Result<i32, D::Error> {
    Ok(Partition::deserialize(input)?.0 as i32)
}

pub(super) fn partitions<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<i32>, D::Error> {
    let list = Vec::<Partition>::deserialize(input)?;
    Ok(list.iter().map(|partition| partition.0 as i32).collect())
}

pub(super) fn offset<'de, D: Deserializer<'de>>(input: D) -> Result<i64, D::Error> {
    Ok(Count::<0, { i64::MAX as u64 }>::deserialize(input)?.0 as i64)
}

pub(super) fn count<'de, D: Deserializer<'de>>(input: D) -> Result<Option<u32>, D::Error> {
    Count::<0, { u32::MAX as u64 }>::deserialize(input).map(|count| Some(count.0 as u32))
}

pub(super) fn status<'de, D: Deserializer<'de>>(input: D) -> Result<Option<u16>, D::Error> {
    Ok(Some(Count::<400, 599>::deserialize(input)?.0 as u16))
}

pub(super) fn millis<'de, D: Deserializer<'de>>(input: D) -> Result<Option<u64>, D::Error> {
    Ok(Some(Millis::<0>::deserialize(input)?.0.as_millis() as u64))
}

pub(super) mod percent {
    use common::settings::Percent;
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    pub(crate) fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Option<f64>, D::Error> {
        Ok(Some(Percent::deserialize(from)?.0))
    }

    /// A bare 0.5 would be refused as unclear, so it is written with its sign.
    pub(crate) fn serialize<S: Serializer>(share: &Option<f64>, to: S) -> Result<S::Ok, S::Error> {
        match *share {
            Some(small) if small > 0.0 && small < 1.0 => to.collect_str(&format_args!("{small}%")),
            other => other.serialize(to),
        }
    }
}
