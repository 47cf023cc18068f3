package main

import (
	"encoding/json"
	"errors"
	"fmt"

	bolt "go.etcd.io/bbolt"

	pb "interop/gen/amends/v1"
)

const openingBalance = 1000

type account struct {
	Available int `json:"available"`
	Held      int `json:"held"`
}

type payment struct {
	Account string `json:"account"`
	Amount  int    `json:"amount"`
}

type action interface {
	// execute writes nothing before it refuses, since bbolt has no savepoints.
	execute(*bolt.Tx, *pb.Command) (*pb.ExecuteResponse, error)
	confirm(*bolt.Tx, *pb.Command) error
	undo(*bolt.Tx, *pb.Command) error
}

func findAction(c *pb.Command) (action, error) {
	switch c.Action {
	case "debit":
		return debit{}, nil
	case "balance":
		return balance{}, nil
	}
	return nil, fmt.Errorf("unknown action %q", c.Action)
}

// debit takes money at once in a saga. As a TCC try, it holds the money until the confirm.
type debit struct{}

func (debit) execute(tx *bolt.Tx, c *pb.Command) (*pb.ExecuteResponse, error) {
	p, a, err := open(tx, c)
	if err != nil {
		return nil, err
	}
	if p.Amount <= 0 {
		return nil, errors.New("the amount must be positive")
	}
	if p.Amount > a.Available {
		return refusal("insufficient_funds", "not enough money"), nil
	}
	if err := adjust(tx, c, -1, +1); err != nil {
		return nil, err
	}
	return doneWith(map[string]int{"paid": p.Amount, "left": a.Available - p.Amount})
}

func (debit) confirm(tx *bolt.Tx, c *pb.Command) error { return adjust(tx, c, 0, -1) }
func (debit) undo(tx *bolt.Tx, c *pb.Command) error    { return adjust(tx, c, +1, -1) }

type balance struct{}

func (balance) execute(tx *bolt.Tx, c *pb.Command) (*pb.ExecuteResponse, error) {
	_, a, err := open(tx, c)
	if err != nil {
		return nil, err
	}
	return doneWith(a)
}

func (balance) confirm(*bolt.Tx, *pb.Command) error { return nil }
func (balance) undo(*bolt.Tx, *pb.Command) error    { return nil }

// open reads a command's payload, and the account that it names.
func open(tx *bolt.Tx, c *pb.Command) (p payment, a account, err error) {
	if err = json.Unmarshal([]byte(c.Payload.GetJson()), &p); err != nil {
		return p, a, errors.New("the payload is not a payment in JSON")
	}
	a.Available = openingBalance
	err = load(tx, "accounts", p.Account, &a)
	return p, a, err
}

// adjust adds multiples of the command's amount to its account. Only a TCC try holds money.
func adjust(tx *bolt.Tx, c *pb.Command, available, held int) error {
	p, a, err := open(tx, c)
	if err != nil {
		return err
	}
	a.Available += available * p.Amount
	if c.Mode == pb.Mode_MODE_TCC && c.Kind == pb.StepKind_STEP_KIND_COMPENSABLE {
		a.Held += held * p.Amount
	}
	return store(tx, "accounts", p.Account, a)
}

func doneWith(output any) (*pb.ExecuteResponse, error) {
	payload, err := jsonPayload(output)
	return &pb.ExecuteResponse{Outcome: &pb.ExecuteResponse_Done{Done: &pb.Done{Output: payload}}}, err
}

// jsonPayload gives the same bytes for the same value, as a repeated Start needs.
func jsonPayload(value any) (*pb.Payload, error) {
	text, err := json.Marshal(value)
	return &pb.Payload{Value: &pb.Payload_Json{Json: string(text)}}, err
}
