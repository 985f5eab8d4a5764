//! Time on the GPU: single bytes, on a socket of their own between a worker and its supervisor.
//! The broker relays them.

use std::time::Duration;

/// From the supervisor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// Any permit but [`Permit::Yield`] only ever answers a [`Report::Want`].
    Permit(Permit),
    /// Replaces the permit that the worker has. One that has just given its own back ignores this.
    Amend(Permit),
    Slice(Slice),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(u8)]
pub enum Permit {
    /// Nobody else wants the GPU: submit without limit, and keep the permit while idle.
    Free = b'F',
    /// Submit without limit, and report how busy that keeps the GPU.
    Shared = b'S',
    /// The same, but keep only a few rounds of time slices in flight.
    Bounded = b'B',
    /// Submit, but keep little in flight, and give the permit back when idle.
    Metered = b'M',
    /// Submit no more, and report when the work so far has finished.
    #[default]
    Yield = b'Y',
}

/// For how long the card runs one context's work before it turns to the next context's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Slice(u8);

/// From a worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Report {
    Want,
    /// It has yielded, and its work has finished.
    Drained,
    /// It has no work, and gives its permit back.
    Rest,
    /// Whether the driver lets it set its time slices.
    Slices(bool),
    /// It has work in flight in this many contexts. With a backlog, the card is not keeping up.
    Busy {
        contexts: u8,
        has_backlog: bool,
    },
}

/// A byte with this bit holds numbers in its other bits.
const NUMBERS: u8 = 0x80;
const BACKLOG: u8 = 0x40;

impl Permit {
    const ALL: [Self; 5] = [Self::Free, Self::Shared, Self::Bounded, Self::Metered, Self::Yield];

    /// Whether other vGPUs have work on the card at the same time.
    pub fn is_concurrent(self) -> bool {
        matches!(self, Self::Shared | Self::Bounded)
    }
}

impl Slice {
    const STEP: Duration = Duration::from_micros(40);
    /// Below this, the card would spend more time on switching than on work.
    pub const SHORTEST: Self = Self(13);
    /// About what the driver gives each context by itself.
    pub const USUAL: Self = Self(51);
    /// Longer slices come out shorter than was asked, which spoils shares that are not equal.
    pub const LONGEST_EXACT: Self = Self(126);
    pub const LONGEST: Self = Self(250);
    /// Slices past the longest exact one go in steps this many times as large.
    const COARSE: u8 = 10;

    /// The longest slice within this time, or else the shortest.
    pub fn within(seconds: f64) -> Self {
        let steps = Duration::try_from_secs_f64(seconds + 1e-9).unwrap_or_default().as_micros()
            / Self::STEP.as_micros();
        let slice = Self(steps.try_into().unwrap_or(u8::MAX)).clamp(Self::SHORTEST, Self::LONGEST);
        if slice <= Self::LONGEST_EXACT {
            return slice;
        }
        Self(slice.0 - slice.0 % Self::COARSE).max(Self::LONGEST_EXACT)
    }

    /// A byte has seven bits for it. The coarse slices take 0 to 12, which no exact one uses.
    fn number(self) -> u8 {
        if self <= Self::LONGEST_EXACT { self.0 } else { (Self::LONGEST.0 - self.0) / Self::COARSE }
    }

    fn from_number(number: u8) -> Self {
        match Self(number) {
            slice if slice >= Self::SHORTEST => slice.min(Self::LONGEST_EXACT),
            _ => Self(Self::LONGEST.0 - number * Self::COARSE),
        }
    }

    pub fn length(self) -> Duration {
        Self::STEP * self.0.into()
    }

    pub fn seconds(self) -> f64 {
        self.length().as_secs_f64()
    }
}

impl Default for Slice {
    fn default() -> Self {
        Self::USUAL
    }
}

impl Direction {
    pub fn byte(self) -> u8 {
        match self {
            Self::Permit(permit) => permit as u8,
            Self::Amend(permit) => (permit as u8).to_ascii_lowercase(),
            Self::Slice(slice) => NUMBERS | slice.number(),
        }
    }

    pub fn from_byte(byte: u8) -> Option<Self> {
        let slice = Slice::from_number(byte & !NUMBERS);
        let permits = Permit::ALL.into_iter().flat_map(|it| [Self::Permit(it), Self::Amend(it)]);
        permits.chain([Self::Slice(slice)]).find(|it| it.byte() == byte)
    }
}

impl Report {
    pub fn byte(self) -> u8 {
        match self {
            Self::Want => b'w',
            Self::Drained => b'd',
            Self::Rest => b'r',
            Self::Slices(true) => b's',
            Self::Slices(false) => b't',
            Self::Busy { contexts, has_backlog } => {
                NUMBERS | if has_backlog { BACKLOG } else { 0 } | contexts.min(BACKLOG - 1)
            }
        }
    }

    pub fn from_byte(byte: u8) -> Option<Self> {
        let busy = Self::Busy { contexts: byte % BACKLOG, has_backlog: byte & BACKLOG != 0 };
        [busy, Self::Want, Self::Drained, Self::Rest, Self::Slices(true), Self::Slices(false)]
            .into_iter()
            .find(|it| it.byte() == byte)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_byte_asks_for_a_slice_that_could_harm_the_card() {
        let slices = (0..=u8::MAX).filter_map(|byte| match Direction::from_byte(byte)? {
            Direction::Slice(slice) => Some(slice.length().as_micros()),
            _ => None,
        });
        let (long, exact) = ((0..13).map(|it| 10_000 - 400 * it), (520..=5040).step_by(40));
        assert_eq!(slices.collect::<Vec<_>>(), long.chain(exact).collect::<Vec<_>>());
        let within = [f64::NAN, 0.0, 0.002, 0.002_039, 0.005_19, 0.006_7, 9.0].map(Slice::within);
        let lengths = within.map(|it| it.length().as_micros());
        assert_eq!(lengths, [520, 520, 2000, 2000, 5040, 6400, 10_000]);
    }

    #[test]
    fn a_report_of_very_many_contexts_stays_a_report_of_contexts() {
        let byte = Report::Busy { contexts: 200, has_backlog: false }.byte();
        assert_eq!(
            Report::from_byte(byte),
            Some(Report::Busy { contexts: 63, has_backlog: false })
        );
    }
}
