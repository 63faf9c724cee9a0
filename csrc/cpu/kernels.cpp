// Compiled once for each instruction set. The headers' unnamed namespaces keep the copies apart.
#include "attention.h"
#include "causal.h"
#include "dropout.h"
#include "gru.h"
#include "loss.h"
#include "sampled.h"
#include "selected.h"
#include "topk.h"
#include "transition.h"
#include "update.h"

namespace fastrec {

const Kernels FASTREC_ISA = {loss,
                             sampled,
                             update,
                             dropout,
                             topk,
                             encode,
                             attention,
                             attention_backward,
                             gru,
                             gru_backward,
                             mixture,
                             mixture_backward,
                             selected,
                             transition,
                             transition_backward,
                             causal,
                             causal_backward,
                             linear,
                             linear_backward};

}  // namespace fastrec
