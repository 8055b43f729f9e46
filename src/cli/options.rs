//! The flags of an attention call that `run` and `bench` share.

use crate::cli::failure::{Failure, Result};
use crate::{Alignment, Attention, BackwardAlgorithm, Dropout};

/// The keys to the left and to the right; `None` is no limit.
pub type Window = [Option<usize>; 2];

#[derive(clap::Args, Default, PartialEq)]
pub struct OptionFlags {
    /// Hide the keys after each query's place on the diagonal
    #[arg(long)]
    pub causal: bool,

    /// See only so many keys before and after that place; -1 is no limit
    #[arg(long, value_name = "LEFT,RIGHT", allow_hyphen_values = true, value_parser = parse_window)]
    pub window: Option<Window>,

    /// Put the first query on the first key [default: the last query on the last key]
    #[arg(long)]
    pub top_left: bool,

    /// Turn each scaled score x into CAP·tanh(x / CAP)
    #[arg(long, value_name = "CAP", allow_hyphen_values = true, value_parser = parse_float)]
    pub softcap: Option<f32>,

    /// Drop each softmax weight with this probability
    #[arg(long, value_name = "P", allow_hyphen_values = true, value_parser = parse_float)]
    pub dropout: Option<f32>,

    /// The seed of dropout [default: 0]
    #[arg(long, value_name = "N", requires = "dropout")]
    pub seed: Option<u64>,
}

impl OptionFlags {
    /// Refuses a flag that would do nothing.
    pub fn check(&self, has_alibi: bool) -> Result<()> {
        let has_window = self.window.unwrap_or_default() != [None; 2];
        if self.top_left && !self.causal && !has_window && !has_alibi {
            let message = "--top-left does nothing without --causal, ALiBi or a --window with a limit; drop it";
            return Err(Failure::Input(message.into()));
        }
        Ok(())
    }

    pub fn apply<'a>(&self, attention: Attention<'a>) -> Attention<'a> {
        let [left, right] = self.window.unwrap_or_default();
        let mut attention =
            attention.causal(self.causal).window(left, right).alignment(self.alignment());
        if let Some(cap) = self.softcap {
            attention = attention.softcap(cap);
        }
        if let Some(dropout) = self.dropout() {
            attention = attention.dropout(dropout);
        }
        attention
    }

    pub fn alignment(&self) -> Alignment {
        if self.top_left { Alignment::TopLeft } else { Alignment::BottomRight }
    }

    pub fn dropout(&self) -> Option<Dropout<'static>> {
        self.dropout.map(|probability| Dropout::new(probability, self.seed.unwrap_or(0)))
    }
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum BackwardFlag {
    FiveProducts,
    TwoPhases,
}

impl BackwardFlag {
    pub fn algorithm(flag: Option<Self>) -> BackwardAlgorithm {
        match flag {
            None => BackwardAlgorithm::Fastest,
            Some(Self::FiveProducts) => BackwardAlgorithm::FiveProducts,
            Some(Self::TwoPhases) => BackwardAlgorithm::TwoPhases,
        }
    }
}

/// Refuses what fp32 would silently turn into zero or infinity.
pub fn parse_float(text: &str) -> Result<f32, &'static str> {
    let value: f32 = text.parse().map_err(|_| "expected a number, such as 0.125")?;
    // By the digits, since a number can be too small for float64 too.
    let mut digits = text.chars().take_while(|c| !matches!(c, 'e' | 'E'));
    if value == 0.0 && digits.any(|digit| matches!(digit, '1'..='9')) {
        Err("it is too small for fp32, which would make it 0; use a larger magnitude")
    } else if value.is_infinite() {
        Err("it is too large for fp32; use a smaller magnitude")
    } else {
        Ok(value)
    }
}

fn parse_window(text: &str) -> Result<Window, &'static str> {
    const EXPECTED: &str = "expected two counts of keys, or -1 for no limit, such as 1024,0";
    let limit = |side: &str| match side.trim() {
        "-1" => Ok(None),
        keys => keys.parse().map(Some).map_err(|_| EXPECTED),
    };
    let (left, right) = text.split_once(',').ok_or(EXPECTED)?;
    Ok([limit(left)?, limit(right)?])
}
