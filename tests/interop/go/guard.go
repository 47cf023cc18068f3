package main

import (
	"fmt"

	bolt "go.etcd.io/bbolt"
	"google.golang.org/protobuf/proto"

	pb "interop/gen/amends/v1"
)

// The rows of the guard table. No action here answers "pending", so that row is left out.
type state string

const (
	none        state = ""
	done        state = "done"
	refused     state = "refused"
	confirmed   state = "confirmed"
	compensated state = "compensated"
	tombstone   state = "tombstone"
)

type record struct {
	State  state
	Answer []byte // the ExecuteResponse to repeat
}

func (r *record) answer() (*pb.ExecuteResponse, error) {
	answer := &pb.ExecuteResponse{}
	return answer, proto.Unmarshal(r.Answer, answer)
}

func refusal(code, reason string) *pb.ExecuteResponse {
	return &pb.ExecuteResponse{Outcome: &pb.ExecuteResponse_Refused{Refused: &pb.Refused{Code: code, Reason: reason}}}
}

func execute(tx *bolt.Tx, r *record, c *pb.Command) (*pb.ExecuteResponse, error) {
	switch r.State {
	case done, refused, confirmed:
		return r.answer()
	case compensated, tombstone:
		return refusal("compensated", "the step was cancelled"), nil
	}
	action, err := findAction(c)
	if err != nil {
		return nil, err
	}
	answer, err := action.execute(tx, c)
	if err != nil {
		return nil, err
	}
	r.State = done
	if no := answer.GetRefused(); no != nil {
		if c.Kind == pb.StepKind_STEP_KIND_RETRIABLE || c.Kind == pb.StepKind_STEP_KIND_ON_ABORT {
			return nil, fmt.Errorf("this kind of step cannot be refused: %s", no.Reason)
		}
		r.State = refused
	}
	r.Answer, err = proto.Marshal(answer)
	return answer, err
}

func confirm(tx *bolt.Tx, r *record, c *pb.Command) (*pb.ConfirmResponse, error) {
	switch r.State {
	case done:
		action, err := findAction(c)
		if err != nil {
			return nil, err
		}
		if err := action.confirm(tx, c); err != nil {
			return nil, err
		}
		r.State = confirmed
		fallthrough
	case confirmed:
		return &pb.ConfirmResponse{Outcome: &pb.ConfirmResponse_Confirmed{Confirmed: &pb.Confirmed{}}}, nil
	}
	conflict := &pb.Conflict{Reason: "the step is not done"}
	return &pb.ConfirmResponse{Outcome: &pb.ConfirmResponse_Conflict{Conflict: conflict}}, nil
}

func compensate(tx *bolt.Tx, r *record, c *pb.Command) (*pb.CompensateResponse, error) {
	if c.Kind == pb.StepKind_STEP_KIND_PIVOT && (r.State == done || r.State == confirmed) {
		answer, err := r.answer()
		return &pb.CompensateResponse{Outcome: &pb.CompensateResponse_TooLate{TooLate: answer.GetDone()}}, err
	}
	switch r.State {
	case confirmed:
		conflict := &pb.Conflict{Reason: "the step is confirmed"}
		return &pb.CompensateResponse{Outcome: &pb.CompensateResponse_Conflict{Conflict: conflict}}, nil
	case done:
		action, err := findAction(c)
		if err != nil {
			return nil, err
		}
		if err := action.undo(tx, c); err != nil {
			return nil, err
		}
		r.State = compensated
		fallthrough
	case compensated:
		return &pb.CompensateResponse{Outcome: &pb.CompensateResponse_Undone{Undone: &pb.Undone{}}}, nil
	case none:
		r.State = tombstone
	}
	return &pb.CompensateResponse{Outcome: &pb.CompensateResponse_NothingToUndo{NothingToUndo: &pb.NothingToUndo{}}}, nil
}
